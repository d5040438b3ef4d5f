"""Which files of a folder `run --code` sends: those that git would not ignore."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from spmd_supervisor.install.bundle import MAX_ENTRIES, MAX_UNPACKED_BYTES
from spmdjob.errors import Invalid

# The second is for what git should keep and the hosts do not need. It wins over the first.
_IGNORE_FILES = (".gitignore", ".spmdjobignore")
_NEVER = {".git", "__pycache__"}
_LARGEST_SHOWN = 5
_FIX = "name what the hosts do not need in .gitignore or .spmdjobignore"

# Each file's rules, with the folder that they are relative to. Outermost first.
_Rules = list[tuple[Path, GitIgnoreSpec]]


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[tuple[Path, dict[Path, int]]]:
    """The folder's real path, and the size of each entry, with a folder before what it holds. What
    the block cannot read is told of in the same way as what cannot be listed."""
    if not folder.is_dir():
        raise Invalid(f"cannot send {folder} as the code: it is not a folder")
    root = folder.resolve()
    sizes: dict[Path, int] = {}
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
        if sum(sizes.values()) > MAX_UNPACKED_BYTES:
            raise too_large(folder, sizes, "and the limit is", MAX_UNPACKED_BYTES)
        yield root, sizes
    except OSError as error:
        raise Invalid(
            f"cannot read {error.filename or folder}: {error.strerror or error}"
        ) from None


def link_target(path: Path, root: Path) -> str:
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(root):
        raise Invalid(
            f"{path.relative_to(root).as_posix()} is a link to {target}, outside the folder, "
            f"which the hosts will not have; copy it in, or {_FIX}"
        )
    return os.path.relpath(target, path.parent)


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


def too_large(folder: Path, sizes: dict[Path, int], words: str, limit: int) -> Invalid:
    root, total = folder.resolve(), sum(sizes.values())
    problem = f"{folder} holds {_size(total)}, {words} {_size(limit)}"
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    lines = (f"  {_size(sizes[p]):>10}  {p.relative_to(root)}" for p in largest if sizes[p])
    return Invalid("\n".join([f"{problem}; {_FIX}. The largest files:", *lines]))


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 / 10 else f"{count} bytes"
