"""The models. tests/cluster/test_admission.py holds the API server to the same answers."""

import re

import pytest
from pydantic import ValidationError

from spmd.layout.tpus import topology_text
from spmdjob.api.crd import custom_resource_definition
from spmdjob.api.job import SPMDJob
from tests.jobs import BAD, GOOD, job, manifest


@pytest.mark.parametrize("name", GOOD)
def test_a_good_job_survives_being_stored(name):
    read = SPMDJob.from_manifest(GOOD[name])
    assert SPMDJob.from_server(read.to_json()) == read


@pytest.mark.parametrize("name", BAD)
def test_a_bad_job_is_refused_with_the_reason(name):
    bad, words = BAD[name]
    with pytest.raises(ValidationError, match=re.escape(words)):
        SPMDJob.from_manifest(bad)


@pytest.mark.parametrize(
    ("name", "label", "topology", "hosts", "chips_per_host", "devices"),
    [
        ("v3-8", "tpu-v3-device", "2x2", 1, 4, 8),
        ("v3-128", "tpu-v3-slice", "8x8", 16, 4, 128),
        ("v4-8", "tpu-v4-podslice", "2x2x1", 1, 4, 4),
        ("v4-32", "tpu-v4-podslice", "2x2x4", 4, 4, 16),
        ("v4-4096", "tpu-v4-podslice", "8x16x16", 512, 4, 2048),
        ("v5e-1", "tpu-v5-lite-podslice", "1x1", 1, 1, 1),
        ("v5litepod-8", "tpu-v5-lite-podslice", "2x4", 1, 8, 8),
        ("v5litepod-16", "tpu-v5-lite-podslice", "4x4", 4, 4, 16),
        ("v5p-128", "tpu-v5p-slice", "4x4x4", 16, 4, 64),
        ("v5p-256", "tpu-v5p-slice", "4x4x8", 32, 4, 128),
        ("v5p-384", "tpu-v5p-slice", "4x4x12", 48, 4, 192),
        ("v5p-512", "tpu-v5p-slice", "4x8x8", 64, 4, 256),
        ("v5p-2048", "tpu-v5p-slice", "8x8x16", 256, 4, 1024),
        ("v5p-17920", "tpu-v5p-slice", "16x20x28", 2240, 4, 8960),
        ("v6e-256", "tpu-v6e-slice", "16x16", 64, 4, 256),
        ("tpu7x-2", "tpu7x", "1x1x1", 1, 1, 2),
        ("tpu7x-128", "tpu7x", "4x4x4", 16, 4, 128),
    ],
)
def test_a_name_gives_gkes_slice(name, label, topology, hosts, chips_per_host, devices):
    shape = job(accelerator=name).spec.shape
    tpu = shape.tpu
    assert (tpu.nodes.label, topology_text(tpu.topology)) == (label, topology)
    assert (shape.hosts, tpu.chips_per_host, shape.devices) == (hosts, chips_per_host, devices)


def test_python_spelling_is_refused_in_a_manifest():
    with pytest.raises(ValidationError, match="devices_per_host"):
        SPMDJob.from_manifest(manifest(devices_per_host=2))


def test_a_job_stored_under_a_newer_crd_is_still_read():
    stored = manifest(later={"a": 1}) | {"status": {"phase": "Running", "later": 1}}
    assert SPMDJob.from_server(stored).status.phase == "Running"


def test_every_field_is_described_for_kubectl_explain():
    def undescribed(schema, path):
        for name, child in schema.get("items", schema).get("properties", {}).items():
            if not child.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(child, f"{path}.{name}")

    schema = custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(schema, "")) == [".apiVersion", ".kind", ".metadata"]
