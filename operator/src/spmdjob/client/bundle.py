"""Packs a folder for `run --code`, leaving out what git would ignore."""

import io
import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from spmd_supervisor.install.bundle import MAX_ENTRIES, MAX_UNPACKED_BYTES
from spmdjob.errors import Invalid

# Every host's kubelet reads all of it from the API server.
MAX_PACKED_BYTES = 8 * 1024 * 1024
# A Secret holds at most 1 MiB.
_PART_BYTES = 1000 * 1000
# The second is for what git should keep and the hosts do not need. It wins over the first.
_IGNORE_FILES = (".gitignore", ".spmdjobignore")
_NEVER = {".git", "__pycache__"}
_LARGEST_SHOWN = 5
_FIX = "name what the hosts do not need in .gitignore or .spmdjobignore"

# Each file's rules, with the folder that they are relative to. Outermost first.
_Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path) -> list[bytes]:
    """The archive, in parts that each fit a Secret."""
    if not folder.is_dir():
        raise Invalid(f"cannot send {folder} as the code: it is not a folder")
    root = folder.resolve()
    sizes: dict[Path, int] = {}
    archive = io.BytesIO()
    try:
        for path in _walk(root, _inherited_rules(root)):
            sizes[path] = 0 if path.is_dir() else path.lstat().st_size
            if len(sizes) > MAX_ENTRIES:
                raise Invalid(
                    f"{folder} has over {MAX_ENTRIES} files, the last of them in "
                    f"{path.relative_to(root).parts[0]}; {_FIX}"
                )
        if not sizes:
            raise Invalid(f"{folder} has no file to send: it is empty, or all of it is ignored")
        if (total := sum(sizes.values())) > MAX_UNPACKED_BYTES:
            size = f"holds {_size(total)}, and the limit is {_size(MAX_UNPACKED_BYTES)}"
            raise _too_large(f"{folder} {size}", sizes, root)
        with tarfile.open(fileobj=archive, mode="w:xz", preset=1) as tar:
            for path in sizes:
                _add(tar, path, root)
                if archive.tell() > MAX_PACKED_BYTES:
                    break
    except OSError as error:
        raise Invalid(
            f"cannot read {error.filename or folder}: {error.strerror or error}"
        ) from None
    if len(content := archive.getvalue()) > MAX_PACKED_BYTES:
        size = (
            f"holds {_size(total)}, which compresses to over the limit, {_size(MAX_PACKED_BYTES)}"
        )
        raise _too_large(f"{folder} {size}", sizes, root)
    return [content[start : start + _PART_BYTES] for start in range(0, len(content), _PART_BYTES)]


def _inherited_rules(root: Path) -> _Rules:
    """Those of the repository above the folder, unless they ignore the folder itself: it was asked
    for by name."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = _read_rules(top, [".git/info/exclude"])
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _read_rules(folder, _IGNORE_FILES)
    return [] if root != top and _is_ignored(root, rules) else rules


def _read_rules(folder: Path, names: tuple[str, ...] | list[str]) -> _Rules:
    rules = []
    for file in (folder / name for name in names):
        if file.is_file():
            lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
            try:
                rules.append((folder, GitIgnoreSpec.from_lines(lines)))
            except ValueError as error:
                raise Invalid(f"cannot follow {file}: {error}") from None
    return rules


def _is_ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() and not path.is_symlink() else ""
    for folder, spec in reversed(rules):
        ignored = spec.check_file(path.relative_to(folder).as_posix() + slash).include
        if ignored is not None:
            return ignored
    return False


def _walk(folder: Path, inherited: _Rules) -> Iterator[Path]:
    rules = [*inherited, *_read_rules(folder, _IGNORE_FILES)]
    for path in sorted(folder.iterdir()):
        mode = path.lstat().st_mode
        if path.name in _NEVER or _is_ignored(path, rules):
            continue
        if stat.S_ISDIR(mode):
            if not (path / "pyvenv.cfg").exists():  # A virtual environment works only where it is.
                yield path
                yield from _walk(path, rules)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield path


def _add(tar: tarfile.TarFile, path: Path, root: Path) -> None:
    # By hand, so that it holds no user's name, and a hard link is a file like any other.
    found = path.lstat()
    entry = tarfile.TarInfo(path.relative_to(root).as_posix())
    entry.mode = stat.S_IMODE(found.st_mode)
    if path.is_symlink():
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(root):
            raise Invalid(
                f"{entry.name} is a link to {target}, outside the folder, which the hosts will not "
                f"have; copy it in, or {_FIX}"
            )
        entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(target, path.parent)
        tar.addfile(entry)
    elif path.is_dir():
        entry.type = tarfile.DIRTYPE
        tar.addfile(entry)
    else:
        content = path.read_bytes()
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))


def _too_large(problem: str, sizes: dict[Path, int], root: Path) -> Invalid:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    lines = (f"  {_size(sizes[p]):>10}  {p.relative_to(root)}" for p in largest if sizes[p])
    return Invalid("\n".join([f"{problem}; {_FIX}. The largest files:", *lines]))


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 / 10 else f"{count} bytes"
