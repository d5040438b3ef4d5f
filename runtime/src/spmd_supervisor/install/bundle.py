"""Unpacks a job's code: a tar archive, compressed with xz, of files, folders and links.

Anyone who may submit a job may have made it. Nothing is written outside the folder, and the size is
bounded. `tarfile`'s own filters would do some of this, but not in every Python that we support.
"""

from __future__ import annotations

import io
import lzma
import os
import shutil
import tarfile
from pathlib import Path

MAX_UNPACKED_BYTES = 64 * 1024 * 1024
MAX_ENTRIES = 20_000


class BadBundle(Exception):
    pass


def unpack(archive: bytes, folder: Path) -> None:
    """All may write to what is unpacked, since the command may run as any user."""
    root, room = folder.resolve(), MAX_UNPACKED_BYTES
    mask = os.umask(0)
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:xz") as entries:
            for count, entry in enumerate(entries, 1):
                room -= entry.size
                if room < 0 or count > MAX_ENTRIES:
                    raise BadBundle(f"over {MAX_UNPACKED_BYTES} bytes or {MAX_ENTRIES} files")
                _write(entries, entry, root)
    except (OSError, EOFError, ValueError, lzma.LZMAError, tarfile.TarError) as error:
        raise BadBundle(str(error)) from error
    finally:
        os.umask(mask)


def _write(entries: tarfile.TarFile, entry: tarfile.TarInfo, root: Path) -> None:
    # Through the links that are there already, so that none can lead a later entry out.
    path = Path(os.path.realpath(root / entry.name))
    if root not in path.parents:
        raise BadBundle(f"{entry.name!r} is outside the folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.isdir():
        path.mkdir(exist_ok=True)
    elif entry.issym():
        path.symlink_to(entry.linkname)
    elif entry.isfile() and (content := entries.extractfile(entry)):
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(0o777 if entry.mode & 0o100 else 0o666)
    else:
        raise BadBundle(f"{entry.name!r} is not a file, a folder or a symbolic link")
