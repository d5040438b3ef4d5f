"""Which packages a standby may import, and what it must know about them."""

from __future__ import annotations

import os
import sys

from ...protocol import notes

FRAMEWORKS = frozenset({"jax", "torch", "torch_xla"})
# Their native code reads variables as it loads, and which ones cannot be seen from Python.
NATIVE = FRAMEWORKS | {"jaxlib", "numpy", "scipy", "tensorflow"}
# Being installed is not enough: a user's own package may be, and may do anything on import.
KNOWN = NATIVE | frozenset(
    {
        *("spmd", "chex", "einops", "equinox", "etils", "flax", "grain", "haiku", "jaxtyping"),
        *("ml_dtypes", "optax", "orbax", "tensorstore", "torchdata", "torchvision"),
        *("accelerate", "datasets", "diffusers", "huggingface_hub", "peft", "safetensors"),
        *("sentencepiece", "tokenizers", "transformers"),
        *("fsspec", "gcsfs", "h5py", "pandas", "PIL", "pyarrow", "sklearn", "sympy", "upath"),
    }
)
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = tuple(os.path.join(notes.VOLUME, name) + os.sep for name in ("spmd", "spmd_supervisor"))
_SITES = ("/site-packages/", "/dist-packages/")


def package_of(module: str) -> str:
    return module.partition(".")[0]


def file_of(module: object) -> str:
    """Without waking a module that loads lazily."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not any(site in file for site in _SITES)


def is_installed(file: str) -> bool:
    return file.startswith((_STANDARD, *_OURS)) or any(site in file for site in _SITES)


def stamp(path: str) -> tuple[int, ...]:
    """It changes when the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns


def has_devices() -> bool:
    """Whether a framework has started its runtime, on any kind of device."""
    bridge, xla = sys.modules.get("jax._src.xla_bridge"), sys.modules.get("_XLAC")
    in_jax = getattr(bridge, "_backends", None)
    return bool(in_jax or getattr(xla, "_xla_runtime_is_initialized", bool)())


def unrepeatable_setting(cores: set[int]) -> str:
    """What a script may do before an import that the library keeps, and a standby cannot copy."""
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return "replaces sys.stdout or sys.stderr"
    return "changes its CPU affinity" if os.sched_getaffinity(0) != cores else ""
