"""When a PyTorch Checkpointer saves, what it keeps, and where it goes back to."""

import torch
import torch_xla
import torch_xla.distributed.spmd as xs

from spmd.torch import Checkpointer
from tests.runtime.keeping_claims import KeepingClaims


class TestTorch(KeepingClaims):
    Checkpointer = Checkpointer

    def array(self, values, dtype):
        return torch.tensor(values, dtype=getattr(torch, dtype)).to("xla")


def test_examining_an_initial_state_that_is_not_computed_yet_changes_no_random_number(
    mesh, tmp_path
):
    def drawn(check_finite):
        torch_xla.manual_seed(1)
        weights = torch.rand(3, 4, device="xla")  # Its rows do not divide over the devices.
        xs.mark_sharding(weights, mesh, ("data", "model"))
        with Checkpointer(tmp_path, check_finite=check_finite) as checkpoints:
            checkpoints.restore({"w": weights})
        later = torch.rand(2, device="xla")
        torch_xla.sync()
        return weights.tolist(), later.tolist(), torch.rand(2, device="xla").tolist()

    assert drawn(True) == drawn(False)
