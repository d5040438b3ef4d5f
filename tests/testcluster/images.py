"""The cluster's images, built from the real Containerfiles on a base of Debian's packages."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.testcluster.commands import run
from tests.testcluster.layout import CACHE, ROOT

OPERATOR = "localhost/spmdjob-operator:dev"
JAX = "localhost/spmdjob-jax:dev"
TORCH_XLA = "localhost/spmdjob-torch-xla:dev"
# Python and JAX, but nothing of ours.
STOCK_JAX = "localhost/stock-jax:dev"
PYTHON = "localhost/python:dev"
NO_PYTHON = "localhost/busybox:dev"
PAUSE = "localhost/pause:dev"
ALL = (OPERATOR, JAX, TORCH_XLA, STOCK_JAX, PYTHON, NO_PYTHON, PAUSE)

STORAGE = CACHE / "buildah" / "root"
# In a mount namespace of its own, so that an interrupted build leaves no mount behind.
_BUILDAH = ["unshare", "--mount", "buildah", "--root", str(STORAGE)]
_BUILDAH += ["--runroot", str(STORAGE.with_name("run")), "--storage-driver", "overlay"]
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


def configuration(image):
    return json.loads(run(*_BUILDAH, "inspect", "--type=image", image))["OCIv1"]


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
