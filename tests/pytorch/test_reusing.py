"""Starting from another run and exporting, on two hosts of each framework. One start serves each.

JAX's part is here too, because only PyTorch's environment has `from_pretrained`.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load

from tests.pytorch import hosts
from tests.runtime import bucket, launcher
from tests.runtime.stores import InBucket, OnDisk

pytestmark = pytest.mark.slow
BUCKET = f"gs://{bucket.NAME}"


@pytest.fixture(scope="module")
def served():
    """A bucket in which the first release's checkpoints can only be read."""
    with bucket.serving() as served:
        for name, data in OnDisk(launcher.ROOT / "tests/stored/0.1.0").files().items():
            served.put(f"released/{name}", data)
        served.refused = []

        def refusal(method, target, body):
            if method != "GET" and b"released" in target.encode() + body[:1000]:
                served.refused.append((method, target))
                return 403
            return None

        served.refusal = refusal
        yield served


@pytest.fixture(scope="module")
def with_jax(served, tmp_path_factory):
    root = tmp_path_factory.mktemp("jax")
    command = ["-m", "tests.runtime.programs.reusing", root, BUCKET]
    results = launcher.run(command, 2, devices=2, environment=served.environment)
    return SimpleNamespace(root=root, hosts=results)


@pytest.fixture(scope="module")
def with_torch(served, with_jax, tmp_path_factory):
    if obstacle := hosts.obstacle():
        pytest.skip(obstacle)
    root = tmp_path_factory.mktemp("torch")
    for name, data in InBucket(served, "llama").files().items():
        OnDisk(root / "from-jax").put(name, data)

    def variables(*place):
        return launcher.spmdjob_variables(*place) | served.environment

    command = ["-m", "tests.pytorch.programs.reusing", root, BUCKET, root / "from-jax"]
    return SimpleNamespace(root=root, hosts=hosts.run(command, "v4-16", variables=variables))


def test_an_nnx_model_starts_with_a_new_head_on_another_mesh_and_restarts_without_its_source(
    with_jax,
):
    for host in with_jax.hosts:
        loaded = {"embedding": host["embedding"], "tile": [40, 8]}
        assert host["first"] == {"start": 0, "head is as initialised": True, **loaded}
        assert host["restarted"] == {"start": 1, "head is as initialised": False, **loaded}


def test_each_of_two_hosts_reads_half_of_the_source(with_jax, with_torch):
    for host in with_jax.hosts + with_torch.hosts:
        assert 0.4 < host["share_read"] < 0.6


def test_a_released_checkpoint_loads_from_a_bucket_that_refuses_writes(
    served, with_jax, with_torch
):
    assert [host["released"][0] for host in with_jax.hosts] == [[17, 8.5]] * 2
    assert [host["released"][0] for host in with_torch.hosts] == [[24.125, 12.0625]] * 2
    assert served.refused == []


def test_from_pretrained_gives_the_logits_of_the_model_in_jax(with_jax, with_torch):
    expected = with_jax.hosts[0]["logits"]
    assert np.std(expected) > 0.1
    np.testing.assert_allclose(with_torch.hosts[0]["logits_from_jax"], expected, atol=1e-4)


def test_a_model_under_fsdp_loads_with_the_same_logits_and_its_tie(with_torch):
    host = with_torch.hosts[0]
    assert (host["distances"]["whole"], host["tied"]) == (0, True)
    index = json.loads((with_torch.root / "whole/model.safetensors.index.json").read_text())
    assert "lm_head.weight" not in index["weight_map"]


def test_an_adapter_on_another_runs_model_survives_a_restart_and_both_exports(served, with_torch):
    distances = with_torch.hosts[0]["distances"]
    assert (distances["adapter"], distances["merged"] < 1e-4) == (0, True)
    assert distances["no adapter"] > 0.1
    there, here = InBucket(served, "adapter").files(), OnDisk(with_torch.root / "adapter").files()
    np.testing.assert_equal(*(load(f.pop("adapter_model.safetensors")) for f in (there, here)))
    assert there == here


def test_a_host_holds_one_file_at_a_time_and_writes_its_share(with_jax, with_torch):
    # Of sixteen: one in the file, its serialised copy, and one in transit.
    assert len(list((with_jax.root / "many").glob("*.safetensors"))) == 16
    assert all(1 < host["tables_held"] < 3.5 for host in with_jax.hosts)
    # The model has 29,000 bytes, a file 5,000, and the last layer that was merged 3,300.
    for host in with_torch.hosts:
        assert len(host["held"]) >= 3
        assert 4000 < max(host["held"]) <= 5000
        assert 4000 < max(host["held_merging"]) <= 5000 + 3300
