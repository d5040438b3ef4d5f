"""This release's supervisor and runtime, as they are sent to a host that lacks them."""

import functools
import hashlib
import io
from pathlib import Path

import spmd_supervisor
from spmd_supervisor.host import releases

_PACKAGES = ("spmd", "spmd_supervisor")


@functools.cache
def _files() -> dict[str, bytes]:
    root = Path(spmd_supervisor.__file__).parent.parent
    paths = (path for package in _PACKAGES for path in sorted((root / package).rglob("*.py")))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def boot_source() -> bytes:
    return _files()["spmd_supervisor/host/boot.py"]


@functools.cache
def digest() -> str:
    whole = hashlib.sha256()
    for name, content in _files().items():
        whole.update(f"{name} {len(content)}\n".encode() + content)
    return whole.hexdigest()[: releases.DIGEST_LENGTH]


@functools.cache
def archive() -> bytes:
    import zipfile

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as files:
        for name, content in _files().items():
            files.writestr(name, content)
    return packed.getvalue()
