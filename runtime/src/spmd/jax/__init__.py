"""Start-up, meshes, feeding and checkpoints for a JAX program on many hosts."""

from spmd.errors import DisagreementError, PeerError, ReadError
from spmd.islands.whoami import this_island
from spmd.jax import _release as _release
from spmd.jax._checkpoints import Checkpointer
from spmd.jax._data import Loader, data_shard, feed, gather
from spmd.jax._diloco import DiLoCo
from spmd.jax._export import export_safetensors
from spmd.jax._means import mean_over_islands
from spmd.jax._mesh import make_mesh
from spmd.jax._pipeline import pipeline
from spmd.jax._reusing import list_checkpoints, load_from, read_checkpoint
from spmd.jax._start import init
from spmd.jax._tpu import compile_only_devices
from spmd.layout.axes import Axis
from spmd.loop.steps import Step
from spmd.rows.packing import Packed

__all__ = [
    "Axis",
    "Checkpointer",
    "DiLoCo",
    "DisagreementError",
    "Loader",
    "Packed",
    "PeerError",
    "ReadError",
    "Step",
    "compile_only_devices",
    "data_shard",
    "export_safetensors",
    "feed",
    "gather",
    "init",
    "list_checkpoints",
    "load_from",
    "make_mesh",
    "mean_over_islands",
    "pipeline",
    "read_checkpoint",
    "this_island",
]
