"""Start-up, meshes, feeding and checkpoints for a PyTorch/XLA program on many hosts."""

from spmd.errors import DisagreementError, PeerError, ReadError
from spmd.islands.whoami import this_island
from spmd.layout.axes import Axis
from spmd.loop.steps import Step
from spmd.rows.packing import Packed
from spmd.torch._checkpoints import Checkpointer, read_checkpoint
from spmd.torch._data import Loader, data_shard, feed, gather
from spmd.torch._diloco import DiLoCo
from spmd.torch._export import export_safetensors
from spmd.torch._means import mean_over_islands
from spmd.torch._mesh import make_mesh
from spmd.torch._pipeline import Pipeline
from spmd.torch._reusing import list_checkpoints, load_from
from spmd.torch._start import init

__all__ = [
    "Axis",
    "Checkpointer",
    "DiLoCo",
    "DisagreementError",
    "Loader",
    "Packed",
    "PeerError",
    "Pipeline",
    "ReadError",
    "Step",
    "data_shard",
    "export_safetensors",
    "feed",
    "gather",
    "init",
    "list_checkpoints",
    "load_from",
    "make_mesh",
    "mean_over_islands",
    "read_checkpoint",
    "this_island",
]
