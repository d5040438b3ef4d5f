"""When islands may become stages, and which of their checkpoints count."""

import pytest

from spmd.checkpoints.stages.common import common_steps, folder_of_stage, require_same_stages
from spmd.islands import current


@pytest.fixture
def on_three_islands(monkeypatch):
    monkeypatch.setattr(current, "_took_them_for_copies", [])
    for name, value in {"ISLANDS": "1", "SLICE_ID": "0", "NUM_SLICES": "3", "SIZES": "3"}.items():
        monkeypatch.setenv(f"SPMD_{name}", value)


@pytest.mark.usefixtures("on_three_islands")
def test_a_job_that_may_go_on_without_an_island_cannot_have_stages(monkeypatch):
    monkeypatch.setenv("SPMD_SIZES", "2,3")
    with pytest.raises(ValueError, match=r"minSlices is 2, .* all 3 .* remove minSlices"):
        current.become_stages(None)


@pytest.mark.usefixtures("on_three_islands")
def test_islands_that_were_taken_for_copies_cannot_become_stages():
    assert current.stages_for("a Checkpointer") is None
    with pytest.raises(RuntimeError, match=r"a Checkpointer came before .* the Pipeline first"):
        current.become_stages(None)


@pytest.mark.parametrize(
    ("held", "common"),
    [([[], []], set()), ([[9], []], set()), ([[19, 9], [9], [19, 9]], {9})],
    ids=["a new run", "a kill in the first checkpoint", "a kill in a later one"],
)
def test_a_step_counts_once_every_stage_has_it(held, common):
    assert common_steps(held) == common


def test_the_names_of_the_stages_folders_stay_as_they_are_stored():
    assert folder_of_stage("/runs/lm", 0, 2) == "/runs/lm/stage-0-of-2"
    assert folder_of_stage("gs://bucket/lm/", 9, 12) == "gs://bucket/lm/stage-9-of-12"
    with pytest.raises(ValueError, match="a run of 12 stages"):
        require_same_stages("saved", ["stage-9-of-12"], 2)


def test_a_folder_of_a_run_without_stages_is_refused_and_other_files_are_not():
    require_same_stages("saved", ["stage-1-of-2", "notes.txt", "007"], 2)
    with pytest.raises(ValueError, match="saved holds a run of 1 stage, and this one has 2"):
        require_same_stages("saved", ["99"], 2)
