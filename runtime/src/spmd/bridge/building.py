"""Compiles the plugin, once for each version of its source, into the user's cache."""

from __future__ import annotations

import fcntl
import hashlib
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from spmd.bridge.setting import WITHOUT_IT, Lacking

_SOURCES = Path(__file__).with_name("plugin")
_COMPILERS = ("c++", "g++", "clang++")
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC")


def built_plugin(environ: Mapping[str, str]) -> Path:
    """Hosts that start together take turns, so one compiles and the others find its work."""
    plugin = _cache(environ) / f"bridge-{_version()}.so"
    if plugin.exists():
        return plugin
    compiler = _compiler(environ)
    try:
        plugin.parent.mkdir(parents=True, exist_ok=True)
        lock = plugin.with_suffix(".lock").open("a")
    except OSError as error:
        raise Lacking(
            f"local hosts need to build a plugin for PyTorch/XLA in {plugin.parent}, and cannot "
            f"({error.strerror}); set XDG_CACHE_HOME to a folder that you can write to"
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not plugin.exists():
            _compile(compiler, draft := plugin.with_suffix(".draft"))
            draft.replace(plugin)
    return plugin


def _cache(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "spmdjob"


def _version() -> str:
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    return hashlib.sha256(b"".join([repr(_FLAGS).encode(), *sources])).hexdigest()[:16]


def _compiler(environ: Mapping[str, str]) -> list[str]:
    chosen = shlex.split(environ.get("CXX", ""))
    for command in [chosen] if chosen else [[name] for name in _COMPILERS]:
        if found := shutil.which(command[0], path=environ.get("PATH")):
            return [found, *command[1:]]
    lack = f"CXX names {chosen[0]}, which was not found" if chosen else "PATH has none"
    raise Lacking(
        f"PyTorch/XLA on several local hosts needs a C++ compiler, and {lack}. Install one "
        f"(`apt install g++`, `dnf install gcc-c++`) or name it in CXX, {WITHOUT_IT}"
    )


def _compile(compiler: list[str], target: Path) -> None:
    command = [*compiler, *_FLAGS, str(_SOURCES / "plugin.cc"), "-o", str(target)]
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ended.returncode:
        raise Lacking(
            f"{compiler[0]} could not build the plugin for PyTorch/XLA on several local hosts. "
            f"Name a C++17 compiler in CXX, {WITHOUT_IT}\n{ended.stderr[-2000:]}"
        )
