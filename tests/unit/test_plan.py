"""What `spmdjob plan` says and draws. tests/runtime/test_plan.py holds it against JAX."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from spmd.rows.shares import Shares, rows_of
from spmdjob.api.accelerators import GENERATIONS
from spmdjob.api.job import SPMDJob
from spmdjob.cli import console
from spmdjob.cli.verbs.plan import show_plan
from spmdjob.errors import Invalid
from spmdjob.planning.plan import plan_job
from spmdjob.planning.staging import Asked
from tests.jobs import GOOD, job, mesh
from tests.testcluster.layout import ROOT

SVG = "{http://www.w3.org/2000/svg}"
LM = {"accelerator": "v5e-16", "mesh": mesh(data=-1, model=2)}


@pytest.fixture
def show(capsys, monkeypatch):
    def show(
        planned, batch_size=None, batch_axes=None, svg=None, as_json=False, columns=80, **pipe
    ):
        monkeypatch.setattr(console.out, "width", columns)
        show_plan(
            planned,
            batch_size=batch_size,
            batch_axes=batch_axes,
            svg=svg,
            as_json=as_json,
            pipeline=Asked(**pipe),
        )
        text = capsys.readouterr().out
        return json.loads(text) if as_json else text

    return show


def test_the_manual_shows_real_output(show):
    assert show(job("lm", **LM), 64) in (ROOT / "docs" / "plan.md").read_text()


@pytest.mark.parametrize("name", GOOD)
def test_any_valid_job_has_a_short_plain_plan_that_fits_the_terminal(show, name):
    planned = SPMDJob.from_manifest(GOOD[name])
    text = show(planned, planned.spec.shape.devices, columns=60)
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 60
    assert len(text.splitlines()) < 130


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"accelerator": "v3-8"}, "1 pool of 1 node, ct3-hightpu-4t\n"),
        ({"accelerator": "v3-32"}, "1 pool of 4 nodes, ct3p-hightpu-4t, topology 4x4\n"),
        ({"accelerator": "v6e-8"}, "1 pool of 1 node, ct6e-standard-8t\n"),
        (
            {"accelerator": "v6e-8", "devicesPerHost": 4, "slices": 3, "capacity": {"spot": True}},
            "3 pools of 2 nodes, ct6e-standard-4t, topology 2x4, Spot\n",
        ),
        ({"accelerator": "tpu7x-16"}, "GKE needs capacity.placementPolicy"),
        ({"accelerator": "nvidia-l4", "hosts": 3, "devicesPerHost": 2}, "3 nodes, g2-standard-24"),
        ({"accelerator": "nvidia-new", "devicesPerHost": 2}, "1 node, with 2 nvidia-new each"),
        ({"accelerator": "nvidia-h100-80gb", "devicesPerHost": 8}, "640 GiB of HBM"),
        ({"hosts": 3}, "any with room for 3 pods"),
    ],
)
def test_it_names_the_nodes_that_are_needed(show, spec, words):
    assert words in show(job(**spec))


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_every_generation_has_a_machine_type_and_a_memory_size(show, generation):
    found = show(job(accelerator=f"{generation.name}-{generation.listed_sizes[-1]}"), as_json=True)
    assert found["nodePools"]["machineType"].endswith("-4t")
    assert found["memoryPerChipGiB"] >= 16


def test_a_3d_slice_is_drawn_layer_by_layer_and_a_large_one_by_its_first_ring(show):
    assert "z=0    z=1\n0─3    0─3\n│ │    │ │\n1─2    1─2\n" in show(
        job(accelerator="v4-16", mesh=mesh(data=2, model=4))
    )
    large = show(job(accelerator="v5p-8192", slices=9, mesh=mesh(data=-1, model=4)))
    assert "model (4)\nz=0\n0─3\n│ │\n1─2\n" in large
    assert "Slice 1 has data 1024-2047\n...\nSlice 8 has data 8192-9215\n" in large


@pytest.mark.parametrize("batch_axes", [None, ("b",), ("c", "a"), ("a", "b", "c"), ()])
def test_without_a_tpu_each_process_reads_the_rows_that_the_loader_gives_it(show, batch_axes):
    planned = job(hosts=2, slices=2, devicesPerHost=6, processesPerHost=2, mesh=mesh(a=2, b=6, c=2))
    readers = show(planned, 48, batch_axes, as_json=True)["batch"]["readers"]
    assert (len(readers), readers[5]["pod"], readers[5]["processInHost"]) == (8, "job-1-0", 1)
    for process, reader in enumerate(readers):
        shares = Shares(plan_job(planned, None, None).layout.mesh, batch_axes, process)
        rows = [row for run in reader["rows"] for row in range(*run)]
        assert rows == rows_of(shares.held, shares.block_size(48)).tolist()


def test_a_tpu_host_is_known_by_its_chips_and_not_by_a_pod(show):
    second = show(job(**LM), 64, as_json=True)["batch"]["readers"][1]
    assert (second["pod"], second["corner"], second["rows"]) == (None, [2, 0], [[48, 64]])


def test_the_picture_has_every_chip_once_for_each_axis(show, tmp_path):
    path = tmp_path / "plan.svg"
    show(job(accelerator="v5p-128", mesh=mesh(data=16, one=1, model=4)), svg=path)
    words = [text.text for text in ElementTree.parse(path).iter(f"{SVG}text")]
    numbers = sorted(int(word) for word in words if word.isdecimal())
    assert numbers == sorted([*range(16)] * 4 + [*range(4)] * 16)
    assert "model (4): a ring spans 4x1x1 chips; link load 1" in words


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"batch_size": 100}, "100 does not split over the 8 positions of data; use 96 or 104"),
        ({"batch_size": 0}, "batch size is 0; use a positive"),
        ({"batch_size": 8, "batch_axes": ("dta",)}, "name axes of the mesh data=8 x model=2"),
        ({"batch_size": 64, "batch_axes": ("data", "data")}, "each at most once"),
        ({"batch_axes": ("data",)}, "add --batch-size"),
        ({"svg": ROOT / "no such folder" / "a.svg"}, "cannot write .*a.svg: No such file"),
    ],
)
def test_bad_input_is_refused_with_the_fix_and_nothing_else(show, capsys, arguments, words):
    with pytest.raises(Invalid, match=words):
        show(job(**LM), **arguments)
    assert capsys.readouterr().out == ""


def test_a_job_too_large_to_plan_is_refused(show):
    with pytest.raises(Invalid, match="102400000 devices, and a plan can hold 1048576"):
        show(job(hosts=100_000, devicesPerHost=1024))


def test_it_needs_no_framework_and_no_unicode():
    program = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys(["jax", "jaxlib", "libtpu", "torch", "kubernetes"]))
        sys.stdout.reconfigure(encoding="ascii")
        from spmdjob.cli.verbs.plan import show_plan
        from tests.jobs import job
        show_plan(job(**{LM}), batch_size=8, batch_axes=None, svg=None, as_json=False)
    """
    assert "0-1 0-1" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_an_elastic_job_lists_its_sizes_and_those_that_the_mesh_skips(show, tmp_path):
    planned = job(accelerator="v5e-16", slices=6, minSlices=1, mesh=mesh(data=-1, fsdp=32))
    text, words = show(planned, 64, svg=tmp_path / "p.svg"), "2, 4, 6 slices; the mesh cannot take"
    assert f"{words} 1, 3, 5\n" in text
    assert words in (tmp_path / "p.svg").read_text()
    assert "     4  data=2 x fsdp=32\n" in text
    found = show(planned, 64, as_json=True)
    assert (found["sizes"], found["skippedSizes"]) == ([2, 4, 6], [1, 3, 5])
    assert "60 or 66 needs no padding" in found["batch"]["padding"]
    assert found["batch"]["readers"][-1]["rows"] == [[44, 64]]


def test_islands_have_one_mesh_each_and_divide_the_rows(show, tmp_path):
    planned = job(accelerator="v3-8", slices=3, islands=True, mesh=mesh(data=-1, fsdp=2))
    text = show(planned, 64, svg=tmp_path / "p.svg")
    assert text.startswith("job: 3 islands of v3-8, mesh data=4 x fsdp=2 on each\n")
    assert "Island 1 has rows 22-42\n" in text
    assert "1: 22-42" in (tmp_path / "p.svg").read_text()
    found = show(planned, 64, as_json=True)
    assert [(axis["size"], axis["slices"]) for axis in found["mesh"]] == [(4, 1), (2, 1)]
    batch, parts = found["batch"], [[0, 22], [22, 43], [43, 64]]
    assert (batch["islandRows"], batch["rowsRead"]) == (parts, 64)
    assert [reader["rows"] for reader in batch["readers"]] == [[part] for part in parts]
