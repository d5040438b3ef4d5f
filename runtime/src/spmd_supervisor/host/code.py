"""Keeps a job's working folder in step with the user's code, and never loses what the job wrote.

A listing gives each path a mark: `d` for a folder, `l` and the target for a link, and `f` or `x`
and a digest for a file or a program. Only a file that still has the mark that we gave it is ours.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Mapping

from spmd_supervisor.host.folder import JobFolder

FOLDER, LINK, FILE, PROGRAM = "dlfx"
Listing = Mapping[str, str]


def file_mark(mode: int, content: bytes) -> str:
    return (PROGRAM if mode & stat.S_IXUSR else FILE) + hashlib.sha256(content).hexdigest()[:32]


def lacking(folder: JobFolder, listing: Listing) -> list[str]:
    """The files whose content must be sent."""
    files = (path for path, mark in listing.items() if mark[0] in (FILE, PROGRAM))
    return [path for path in files if _mark_of(folder, path) != listing[path]]


def install(folder: JobFolder, listing: Listing, contents: Mapping[str, bytes]) -> list[str]:
    """`contents` has the files that were lacking. Returns the new names of what was in the way."""
    _take_out(folder, keeping=listing)
    if not listing:
        return []
    os.makedirs(folder.work, exist_ok=True)
    with open(folder.shipped, "w", encoding="utf-8") as file:
        json.dump(listing, file)
    set_aside = []
    for path, mark in sorted(listing.items()):
        is_unsent = mark[0] in (FILE, PROGRAM) and path not in contents
        if is_unsent or _mark_of(folder, path) == mark:
            continue
        place = os.path.join(folder.work, path)
        if os.path.lexists(place):
            names = (f"{place}.kept-{number}" for number in itertools.count(1))
            set_aside.append(next(name for name in names if not os.path.lexists(name)))
            os.rename(place, set_aside[-1])
            _forget_bytecode(place)
        _write(place, mark, contents.get(path, b""))
    return set_aside


def withdraw(folder: JobFolder) -> None:
    _take_out(folder, keeping={})


def _take_out(folder: JobFolder, keeping: Listing) -> None:
    try:
        with open(folder.shipped, "rb") as file:
            shipped: Listing = json.load(file)
    except (FileNotFoundError, ValueError):
        return
    for path, mark in sorted(shipped.items(), reverse=True):
        place = os.path.join(folder.work, path)
        if keeping.get(path) == mark or _mark_of(folder, path) != mark:
            continue
        if mark == FOLDER:
            _remove_if_empty(place)
        else:
            os.unlink(place)
            _forget_bytecode(place)
    os.unlink(folder.shipped)
    if not keeping:
        _remove_if_empty(folder.work)


def _write(place: str, mark: str, content: bytes) -> None:
    if mark == FOLDER:
        os.mkdir(place)
    elif mark[0] == LINK:
        os.symlink(mark[1:], place)
    else:
        mode = 0o777 if mark[0] == PROGRAM else 0o666
        descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
        except OSError:
            os.unlink(place)
            raise


def _mark_of(folder: JobFolder, path: str) -> str | None:
    place = os.path.join(folder.work, path)
    while path := os.path.dirname(path):
        if os.path.islink(os.path.join(folder.work, path)):
            return None  # The job has put a link in place of a folder. What is there is not ours.
    with contextlib.suppress(OSError):
        mode = os.lstat(place).st_mode
        if stat.S_ISDIR(mode):
            return FOLDER
        if stat.S_ISLNK(mode):
            return LINK + os.readlink(place)
        if stat.S_ISREG(mode):
            with open(place, "rb") as file:
                return file_mark(mode, file.read())
    return None


def _forget_bytecode(place: str) -> None:
    """Python would trust it, if the new file had the same size and came in the same second."""
    parent, name = os.path.split(place)
    if name.endswith(".py"):
        cache = os.path.join(parent, "__pycache__")
        for compiled in glob.glob(glob.escape(os.path.join(cache, name[:-3])) + ".*.pyc"):
            os.unlink(compiled)
        _remove_if_empty(cache)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
