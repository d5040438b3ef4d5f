"""TPU devices that can be laid out and compiled for on a machine that has none."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

from jax.experimental import topologies

from spmd.arguments import whole_number
from spmd.jax._internals import has_tpu
from spmd.layout.tpus import named_slice, topology_text

# Without hardware, libtpu complains that these are missing. Its lock file guards chips, so here it
# would only keep a second compilation from running. JAX has already turned metadata queries off.
_WITHOUT_HARDWARE = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def compile_only_devices(
    accelerator: str, *, topology: str | None = None, slices: int = 1
) -> list[Any]:
    """libtpu's description of the devices of, say, a "v5p-128". The arguments are the manifest's.

    Give them to `make_mesh`, and compile a step from `jax.ShapeDtypeStruct`s. Nothing can run on
    them. A device's `device_memory_bytes_limit` is the memory that a program may use.
    """
    tpu = named_slice(accelerator, topology)
    options: dict[str, Any] = {
        "chips_per_host_bounds": tpu.host_sides,
        "num_slices": whole_number("slices", slices, 1),
    }
    if tpu.generation.name == "v4":
        options["chip_config_name"] = "megacore"  # One device a chip, as on the hardware.
    if not os.environ.get("TPU_LIBRARY_PATH") and importlib.util.find_spec("libtpu") is None:
        raise ModuleNotFoundError(
            "compiling for a TPU needs libtpu, which exists for x86-64 Linux; "
            "run `pip install 'jax[tpu]'`"
        )
    name = f"{tpu.generation.name}:{topology_text(tpu.topology)}"
    lent = {} if has_tpu() else {k: v for k, v in _WITHOUT_HARDWARE.items() if k not in os.environ}
    os.environ.update(lent)
    try:
        return list(topologies.get_topology_desc(name, "tpu", **options).devices)
    finally:
        for variable in lent:
            del os.environ[variable]
