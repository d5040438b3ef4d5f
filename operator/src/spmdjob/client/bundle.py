"""Packs a folder for `run --code` on a cluster."""

import io
import stat
import tarfile
from pathlib import Path

from spmdjob.access import code

# Every host's kubelet reads all of it from the API server.
MAX_PACKED_BYTES = 8 * 1024 * 1024
# A Secret holds at most 1 MiB.
_PART_BYTES = 1000 * 1000


def pack(folder: Path) -> list[bytes]:
    """The archive, in parts that each fit a Secret."""
    archive = io.BytesIO()
    with (
        code.reading(folder) as (root, sizes),
        tarfile.open(fileobj=archive, mode="w:xz", preset=1) as tar,
    ):
        for path in sizes:
            _add(tar, path, root)
            if archive.tell() > MAX_PACKED_BYTES:
                break
    if len(content := archive.getvalue()) > MAX_PACKED_BYTES:
        raise code.too_large(folder, sizes, "which compresses to over the limit,", MAX_PACKED_BYTES)
    return [content[start : start + _PART_BYTES] for start in range(0, len(content), _PART_BYTES)]


def _add(tar: tarfile.TarFile, path: Path, root: Path) -> None:
    # By hand, so that it holds no user's name, and a hard link is a file like any other.
    found = path.lstat()
    entry = tarfile.TarInfo(path.relative_to(root).as_posix())
    entry.mode = stat.S_IMODE(found.st_mode)
    if path.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, code.link_target(path, root)
        tar.addfile(entry)
    elif path.is_dir():
        entry.type = tarfile.DIRTYPE
        tar.addfile(entry)
    else:
        content = path.read_bytes()
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
