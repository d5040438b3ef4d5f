"""What torch_xla's own parsing makes of the variables that a bare TPU VM is given."""

import os

import pytest
from torch_xla._internal import tpu

from spmdjob.api.shape import HostId
from spmdjob.ssh.hardware import hardware_variables
from tests.jobs import job


@pytest.mark.parametrize(
    ("accelerator", "kind", "version", "workers", "chips"),
    [
        ("v3-8", "v3", 3, 1, "2,2,1"),
        ("v3-32", "v3", 3, 4, "4,4,1"),
        ("v4-32", "v4", 4, 4, "2,2,4"),
        ("v5e-8", "v5litepod", 5, 1, "2,4,1"),
        ("v5e-16", "v5litepod", 5, 4, "4,4,1"),
        ("v5p-128", "v5p", 5, 16, "4,4,4"),
        ("v6e-1", "v6e", 6, 1, "1,1,1"),
        ("tpu7x-16", "tpu7x", 7, 2, "2,2,2,2"),
    ],
)
def test_torch_xla_knows_its_tpu_and_asks_nobody(
    monkeypatch, accelerator, kind, version, workers, chips
):
    spec = job(accelerator=accelerator, slices=2, islands=True).spec
    addresses = {host: "10.0.{}.{}".format(*host) for host in spec.shape.host_ids()}
    told = hardware_variables(spec, HostId(1, workers - 1), addresses)
    monkeypatch.setattr(os, "environ", told | {"TPU_SKIP_MDS_QUERY": "true"})
    monkeypatch.setattr(tpu, "_get_metadata", lambda key: pytest.fail(f"it asked for {key}"))

    assert (tpu.get_tpu_type(), tpu.version()) == (kind, version)
    assert (tpu.num_tpu_workers(), tpu.worker_id()) == (workers, workers - 1)
    assert tpu.get_worker_ips()[-1] == (f"10.0.1.{workers - 1}" if workers > 1 else "localhost")
    tpu.configure_topology(local_rank=0, local_world_size=1)
    assert os.environ["TPU_PROCESS_BOUNDS"] == chips
