"""Gives the built images to containerd without copying them.

Exporting and importing 2.7 GB would copy and hash each byte several times, at every start. But
Buildah and containerd both keep a layer as a folder for overlayfs. So containerd imports each image
with a stub for every layer, and each stub's folder is then filled with hard links to the real one.
Containers see the files and the configuration that the build made. Only the digests differ.
"""

import hashlib
import io
import json
import shutil
import tarfile

from tests.testcluster import images
from tests.testcluster.commands import retry, run, start_daemon
from tests.testcluster.layout import IMAGE_STORE, STATE

_STUB = "stub-of-"


def fill():
    """Make the one store that all nodes then share."""
    archive = STATE / "stubs.tar"
    archive.write_bytes(_stub_images())
    _import(archive)
    for stub in IMAGE_STORE.glob(f"*.overlayfs/snapshots/*/fs/{_STUB}*"):
        real = images.STORAGE / "overlay" / stub.name.removeprefix(_STUB) / "diff"
        stub.unlink()
        run("cp", "--archive", "--link", f"{real}/.", stub.parent)


def share(destination):
    """Layers never change, so hard links will do. Each containerd writes to its own databases."""
    run("cp", "--archive", "--link", IMAGE_STORE, destination)
    for database in destination.glob("*/*.db"):
        database.unlink()
        shutil.copy(IMAGE_STORE / database.relative_to(destination), database)


def _stub_images():
    """In the format of `docker save`."""
    files, manifest = {}, []
    for number, name in enumerate(images.ALL):
        layers = {f"{layer}.tar": _tar({f"{_STUB}{layer}": b""}) for layer in _layers_of(name)}
        digests = [f"sha256:{hashlib.sha256(stub).hexdigest()}" for stub in layers.values()]
        config = images.configuration(name) | {"rootfs": {"type": "layers", "diff_ids": digests}}
        files |= layers | {f"{number}.json": json.dumps(config).encode()}
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": list(layers)})
    return _tar(files | {"manifest.json": json.dumps(manifest).encode()})


def _layers_of(name):
    """Buildah's ids, the lowest first."""

    def index(kind):
        return json.loads((images.STORAGE / f"overlay-{kind}" / f"{kind}.json").read_text())

    parents = {layer["id"]: layer.get("parent") for layer in index("layers")}
    layers = [image["layer"] for image in index("images") if name in image.get("names", [])]
    while parent := parents[layers[0]]:
        layers.insert(0, parent)
    return layers


def _tar(files):
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return buffer.getvalue()


def _import(archive):
    socket, config = STATE / "import.sock", STATE / "import.toml"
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
    try:
        retry(*ctr, "version")
        run(*ctr, "images", "import", archive)
    finally:
        containerd.terminate()
        containerd.wait()
