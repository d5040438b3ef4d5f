"""Islands as the stages of one model, on real supervisors and real torch_xla."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.jobs import eventually, losses
from tests.local.conftest import run  # noqa: F401
from tests.local.plotted import on_islands, told
from tests.pytorch import hosts
from tests.runtime.averaging_claims import everywhere, run_job, run_locally
from tests.runtime.launcher import ROOT

pytestmark = pytest.mark.skipif(hosts.obstacle() is not None, reason=str(hosts.obstacle()))

SCHEDULES = ["1F1B", "GPipe", "Interleaved1F1B", "LoopedBFS"]
REFUSALS = {
    "mean": r"RuntimeError: mean_over_islands\(\) needs islands that each hold the whole model",
    "diloco": "RuntimeError: DiLoCo needs islands that each hold the whole model",
    "snapshots": "ValueError: snapshot_every is 1, but the stages",
    "schedule": "ValueError: schedule is 'ZBVZeroBubble'; use 1F1B or GPipe",
    "few": "ValueError: microbatches is 1, .* use 2 or more",
    "microbatches": r"DisagreementError: .* microbatches: 3 \(island 0\) against 4 \(island 1\)",
    "mesh": r"DisagreementError: .* mesh: data=2 x tensor=2 \(island 0\) against data=4",
    "batch": "ValueError: a batch of 16 rows .* use 2 or 4 for microbatches, or .* 12 or 18",
    "seed": r"DisagreementError: .* their data's seed: 0 \(island 0\) against 1",
    "position": r"DisagreementError: .* their data's step: 0 \(island 0\) against 1",
    "dtype": r"DisagreementError: .* the target: int64\[12, 4\] .* against int32\[12, 4\]",
    "shape": r"DisagreementError: .* the target: int64\[12, 4\] .* against int64\[12, 3\]",
    "rows": "DisagreementError: the stages were given different targets",
    "call": r"DisagreementError: .*pipeline.step\(\) .* against pipeline.evaluate\(\)",
    "lost": r"DamageError: no step is in every stage's .* \[0, 1, 2\], stage 1 has \[\]",
    "metric": r"DisagreementError: .* its metric: 0.0 \(island 0\) against 1.0",
    "other": "ValueError: .* holds a run of 7 stages, and this one has 2",
    "going on": r"RuntimeError: island . failed in the middle of a step .*IndexError.* let that",
}


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("job"), hosts.PYTHON, "tests.pytorch.programs.stages")


def of_all(stages, key):
    return [host[key] for stage in stages for host in stage]


@pytest.mark.xdist_group("torch-stages")
class TestOnTwoIslandsOfTwoHosts:
    """One job serves all the claims. The looped schedules make four stages of it."""

    @pytest.mark.parametrize("schedule", SCHEDULES)
    def test_a_padded_batch_has_the_plain_models_loss_and_gradients(self, stages, schedule):
        assert max(map(max, of_all(stages, schedule))) < 1e-5

    @pytest.mark.parametrize("schedule", SCHEDULES)
    def test_an_evaluation_has_the_same_loss_and_leaves_no_gradient(self, stages, schedule):
        difference, has_gradients = everywhere(stages, f"{schedule} evaluated")
        assert abs(difference) < 1e-5
        assert not has_gradients

    def test_a_feed_with_keywords_and_a_weight_for_each_token_is_exact_too(self, stages):
        assert max(map(max, of_all(stages, "by token"))) < 1e-5

    def test_a_host_sends_its_own_rows_of_each_microbatch_and_each_tile_once(self, stages):
        tokens = 2 * 4  # Of a microbatch's four rows, a host has two.
        floats, integers, booleans, scalar = tokens * 8 * 4, tokens * 8, tokens, 4
        forward, backward = [floats + integers + booleans + scalar] * 3, [floats + scalar] * 3
        assert of_all(stages, "sent") == [forward, forward, backward, backward]

    def test_a_sum_is_over_the_stages(self, stages):
        assert everywhere(stages, "sum") == 1 + 2

    def test_with_one_seed_stages_draw_their_own_numbers_and_their_scripts_the_same(self, stages):
        first, _, second, _ = of_all(stages, "drawn inside")
        assert len({*first, *second}) == 2 * 2 * 3  # Stages, steps and microbatches.
        assert len(set(everywhere(stages, "drawn outside"))) == 2

    def test_neither_later_steps_nor_more_microbatches_compile_more(self, stages):
        for counts in of_all(stages, "compilations"):
            few, many = counts[:4], counts[4:]
            assert (len(set(few[1:])), len(set(many[1:]))) == (1, 1), counts
            # Only to cut the larger batch, and to add up its losses.
            assert many[-1] - few[-1] <= 2, counts

    @pytest.mark.parametrize("name", REFUSALS)
    def test_a_mistake_is_refused_on_every_host(self, stages, name):
        for said in of_all(stages, name):
            assert re.match(REFUSALS[name], said)

    def test_each_stage_resumes_its_own_state_and_keeps_no_more_than_it_is_told(self, stages):
        expected = {"kept": ["2"], "resumed": [3, 2], "left": ["2", "5"]}
        assert everywhere(stages, "whole") == expected

    def test_stages_that_export_to_one_folder_do_not_replace_each_other(self, stages):
        assert of_all(stages, "exported") == [[2, 2], [2, 2], [12, 12], [12, 12]]

    def test_a_save_that_one_stage_or_a_person_asks_for_is_made_on_all(self, stages):
        assert everywhere(stages, "forced") == [False, True, False]
        assert set(everywhere(stages, "asked and kept")) == {"1", str(everywhere(stages, "asked"))}

    def test_a_step_that_one_stage_has_not_committed_counts_on_none(self, stages):
        seen = of_all(stages, "uncommitted")
        assert [host["resumed"] for host in seen] == [[2, 1]] * 4
        assert seen[0]["left"] == ["0", "1", "2.incomplete", "5"]
        warning = "checkpoint 2 is missing from the folder of stage 1, so it does not count"
        assert f"{warning}. Resuming from step 1" in stages[0][0]["uncommitted said"]

    def test_damage_on_one_stage_sends_all_back(self, stages):
        assert everywhere(stages, "damaged")["resumed"] == [2, 1]

    def test_a_nan_on_one_stage_makes_all_keep_and_resume_the_last_finite_step(self, stages):
        seen = everywhere(stages, "nan")
        assert (seen["kept"], seen["resumed"]) == (["0", "2"], [1, 0])

    def test_all_keep_and_go_back_to_the_best_step(self, stages):
        seen = everywhere(stages, "best")
        assert (seen["kept"], seen["resumed"]) == (["1", "2"], [2, 1])


def test_three_stages_end_as_if_unbroken_after_a_wait_two_kills_and_a_sigterm(run):  # noqa: F811
    mishaps = [[1, 1, "go on"], [1, 3, "kill"], [2, 5, "commit"], [0, 8, "sigterm"]]
    program = "tests.pytorch.programs.stage_recovering"
    plot = {"steps": 10, "mishaps": mishaps}
    job = on_islands(run, plot, program, hosts.PYTHON, slices=3, devicesPerHost=2)
    job.wrote("met.1.1")
    for neighbour in (0, 2):  # A supervisor counts no stall while this note names an island.
        note = Path(told(job, "notes", neighbour)[0], "standing")
        eventually(lambda note=note: json.loads(note.read_text())["awaited"] == [1])
    (job.folder / "go on").touch()
    status = job.ends(0)
    for stage in range(3):
        assert told(job, "step", stage) == [0, 2, 4, 9], job.log
        assert told(job, "weights", stage) == told(job, "unbroken", stage)
    assert [island["restarts"] for island in status["islands"]] == [0, 1, 1], job.log


def test_the_example_learns_with_the_plain_models_gradients(tmp_path):
    job = yaml.safe_load((ROOT / "examples/pipeline-torch/job.yaml").read_text())
    spec = job["spec"]
    spec |= {"accelerator": "cpu", "devicesPerHost": 2, "checkpointDir": str(tmp_path / "saved")}
    spec["restart"] = {"maxRestarts": 0, "standby": False}
    spec["command"] = [str(hosts.PYTHON), *spec["command"][1:], "--steps=11"]
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    output = run_locally(tmp_path / "job.yaml")
    errors = re.findall(r"plain model's gradients to within (\S+)", output)
    assert [float(error) < 1e-6 for error in errors] == [True, True], output
    assert losses(output)[10] < losses(output)[0] - 1
