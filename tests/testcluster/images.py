"""The cluster's images, built from the real Containerfiles on a base of Debian's packages."""

import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.testcluster.commands import retry, run, start_daemon
from tests.testcluster.layout import CACHE, IMAGE_STORE, ROOT, STATE

OPERATOR = "localhost/spmdjob-operator:dev"
JAX = "localhost/spmdjob-jax:dev"
TORCH_XLA = "localhost/spmdjob-torch-xla:dev"
# Python and JAX, but nothing of ours.
STOCK_JAX = "localhost/stock-jax:dev"
PYTHON = "localhost/python:dev"
NO_PYTHON = "localhost/busybox:dev"
PAUSE = "localhost/pause:dev"

_STORAGE = CACHE / "buildah"
# In a mount namespace of its own, so that an interrupted build leaves no mount behind.
_BUILDAH = ["unshare", "--mount", "buildah", "--root", f"{_STORAGE}/root"]
_BUILDAH += ["--runroot", f"{_STORAGE}/run", "--storage-driver", "overlay"]
_MACHINE_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def build():
    if not _exists(PAUSE):
        _build_busybox()
    if not _exists(PYTHON):
        print("Building a base image from Debian's packages", flush=True)
        _build_python()
    # The machine's certificates are lent to the build, for a package mirror that needs them.
    options = ["--pull-never", "--isolation=chroot", "--network=host"]
    options += [f"--volume={_MACHINE_CERTIFICATES}:{_MACHINE_CERTIFICATES}:ro"]
    settings = {
        "ENGINE": shlex.join(_BUILDAH),
        "BUILD_FLAGS": shlex.join(options),
        "BASE": PYTHON,
        "VARIANT": "cpu",
        "REGISTRY": "localhost",
        "TAG": "dev",
    }
    print("Building the images", flush=True)
    with ThreadPoolExecutor() as pool:
        script, env = ROOT / "images" / "build", os.environ | settings
        list(pool.map(lambda name: run(script, name, env=env), ["torch-xla", "jax", "operator"]))
    stock = ["--target=dependencies", f"--build-arg=BASE={PYTHON}", "--build-arg=VARIANT=cpu"]
    stock += ["--layers", "--file=images/jax/Containerfile", f"--tag={STOCK_JAX}"]
    run(*_BUILDAH, "build", *options, *stock, ROOT, cwd=ROOT)


def _exists(image):
    command = [*_BUILDAH, "inspect", "--type=image", image]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _commit(image, content, *settings):
    container = run(*_BUILDAH, "from", "scratch").strip()
    run(*_BUILDAH, "add", container, content, "/")
    run(*_BUILDAH, "config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", *settings, container)
    run(*_BUILDAH, "commit", "--rm", container, image)


def _build_busybox():
    with tempfile.TemporaryDirectory() as root:
        programs = Path(root, "bin")
        programs.mkdir()
        shutil.copy(shutil.which("busybox"), programs)
        shutil.copy(shutil.which("tini-static"), programs / "tini")
        for name in set(run("busybox", "--list").split()) - {"busybox"}:
            (programs / name).symlink_to("busybox")
        _commit(NO_PYTHON, root, "--cmd=sh")
        _commit(PAUSE, root, '--entrypoint=["/bin/tini", "--", "/bin/sleep", "2147483647"]')


def _build_python():
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "root.tar")
        run(
            "mmdebstrap",
            "--variant=essential",
            # jaxlib needs libstdc++.
            "--include=python3,python3-venv,ca-certificates,libstdc++6",
            *(f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "man", "locale")),
            '--customize-hook=rm -f "$1"/etc/resolv.conf "$1"/etc/hostname',
            "bookworm",
            archive,
        )
        _commit(PYTHON, archive)


def unpack():
    """Import the images once, into a containerd store that all nodes then share."""
    socket = STATE / "import.sock"
    config = STATE / "import.toml"
    config.write_text(f"""
        version = 2
        root = "{IMAGE_STORE}"
        state = "{STATE / "import"}"
        grpc.address = "{socket}"
        disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt",
                            "io.containerd.snapshotter.v1.aufs"]
    """)
    containerd = start_daemon("import", "unshare", "--mount", "containerd", "--config", config)
    ctr = ["ctr", "--address", socket, "--namespace", "k8s.io"]

    def load(*images):
        archive = STATE / f"{Path(images[0]).name.partition(':')[0]}.tar"
        for image in images:
            run(*_BUILDAH, "push", image, f"docker-archive:{archive}:{image}")
            run(*ctr, "images", "import", archive)
            archive.unlink()

    try:
        retry(*ctr, "version")
        load(PAUSE, NO_PYTHON, PYTHON)
        # Side by side, those that share no layer but the base's.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kin: load(*kin), [[TORCH_XLA], [STOCK_JAX, JAX, OPERATOR]]))
    finally:
        containerd.terminate()
        containerd.wait()


def share_store(destination):
    """Layers never change, so hard links will do. Each containerd writes to its own databases."""
    run("cp", "--archive", "--link", IMAGE_STORE, destination)
    for database in destination.glob("*/*.db"):
        database.unlink()
        shutil.copy(IMAGE_STORE / database.relative_to(destination), database)
