"""Which packages a standby may import, and what it must know about them."""

from __future__ import annotations

import os
import sys
from typing import Any

from ...protocol import notes

FRAMEWORKS = frozenset({"jax", "torch", "torch_xla"})
# Their native code reads variables as it loads, and which ones cannot be seen from Python.
NATIVE = FRAMEWORKS | {"jaxlib", "numpy"}
# What the native code of the other libraries reads, and of the mathematics under them.
NATIVE_VARIABLES = ("OMP_", "KMP_", "MKL_", "OPENBLAS_", "TF_", "CUDA_", "ARROW_", "TENSORSTORE_")
# Being installed is not enough: a user's own package may be, and may do anything on import.
KNOWN = NATIVE | frozenset(
    {
        *("spmd", "chex", "einops", "equinox", "etils", "flax", "grain", "haiku", "jaxtyping"),
        *("ml_dtypes", "optax", "orbax", "tensorstore", "torchdata", "torchvision"),
        *("accelerate", "datasets", "diffusers", "huggingface_hub", "peft", "safetensors"),
        *("sentencepiece", "tokenizers", "transformers"),
        *("fsspec", "gcsfs", "h5py", "pandas", "PIL", "pyarrow", "sklearn", "sympy", "upath"),
        *("scipy", "tensorflow"),
    }
)
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = tuple(os.path.join(notes.VOLUME, name) + os.sep for name in ("spmd", "spmd_supervisor"))
_SITES = ("/site-packages/", "/dist-packages/")


def package_of(module: str) -> str:
    return module.partition(".")[0]


def members_of(module: object) -> dict[str, Any]:
    """Without waking a module that loads lazily."""
    try:
        members: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return members


def file_of(module: object) -> str:
    file = members_of(module).get("__file__")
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


def obstacle(name: str, module: object, cores: set[int]) -> str:
    """What a script may do about an import that a standby cannot copy."""
    if not getattr(members_of(module).get("__spec__"), "_initializing", False):
        return f"the script loads {name} lazily, or by hand"
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return f"the script replaces sys.stdout or sys.stderr before it imports {name}"
    if os.sched_getaffinity(0) != cores:
        return f"the script changes its CPU affinity before it imports {name}"
    return ""
