"""A pipeline's timetable and sizes, and what `spmdjob plan` says of them."""

import itertools
import re

import pytest

from spmd.layout.stages import Timetable
from spmdjob.errors import Invalid
from spmdjob.manifest.loading import load_job
from tests import pages
from tests.jobs import job, mesh
from tests.unit.test_plan import show as show

SIZES = list(itertools.product((1, 2, 3, 4), (1, 2, 3, 4, 6, 12), (1, 2, 3)))
TWO_SLICES = {"accelerator": "v4-16", "slices": 2}
STAGED = job(**TWO_SLICES, mesh=mesh(stage=2, data=-1, model=2))


@pytest.mark.parametrize("sizes", [s for s in SIZES if s[2] == 1 or s[1] % s[0] == 0], ids=str)
def test_a_microbatch_meets_the_layers_in_order_and_never_waits(sizes):
    table = Timetable(*sizes)
    is_busy, microbatches, rounds = table.work()
    for microbatch in range(table.microbatches):
        ticks, stages = (is_busy & (microbatches == microbatch)).T.nonzero()
        assert list(rounds[stages, ticks] * table.stages + stages) == list(range(len(ticks)))
        assert list(ticks - ticks[0]) == list(range(table.stages * table.rounds))
    assert 1 - is_busy.mean() == pytest.approx(table.bubble)


def test_every_size_that_a_refusal_names_is_accepted():
    def fixes(check, *arguments):
        try:
            check(*arguments)
        except ValueError as error:
            return str(error).partition("; use ")[2].split(", or ")
        return []

    named = 0
    for (stages, microbatches, rounds), size in itertools.product(SIZES, (1, 7, 10, 24)):
        table = Timetable(stages, microbatches, rounds)
        for fix in fixes(table.check_layers, size):
            for number in map(int, re.findall(r"\d+", fix)):
                mended = Timetable(number, microbatches, rounds) if "stage" in fix else table
                mended.check_layers(size if "stage" in fix else number)
                named += 1
        for fix in fixes(table.check_batch, size * 12, 2):
            for number in map(int, re.findall(r"\d+", fix)):
                mended = table if "a batch" in fix else Timetable(stages, number, rounds)
                batch = None if "another batch" in fix else size * 12
                mended.check_batch(number if "a batch" in fix else batch, 2)
                named += 1
    assert named > 500


def test_the_manual_shows_real_output(show):
    [shown] = [block for block in pages.blocks("plan.md", "text") if "Bubble" in block]
    assert shown in show(STAGED, 32, ("data",), microbatches=4, rounds=2)
    assert "Across slices: stage; inside a slice: data, model\n" in show(STAGED)


def test_a_stage_axis_is_enough_to_compare_the_bubbles_that_the_batch_allows(show):
    found = show(STAGED, 32, ("data",), as_json=True)
    assert found["crossingAxes"] == ["stage"]
    assert [(one["microbatches"], one["bubble"]) for one in found["pipeline"]["timetables"]] == [
        (2, 1 / 3),
        (4, 1 / 5),
        (8, 1 / 9),
    ]
    assert show(job(**TWO_SLICES), as_json=True)["pipeline"] is None


def test_stages_inside_a_slice_and_rows_split_over_stages_are_pointed_out(show):
    inside = show(job(**TWO_SLICES, mesh=mesh(data=-1, pp=2)), axis="pp")
    assert "The stages do not cross slices" in inside
    assert "but stage splits them" in show(STAGED, 32)
    assert not re.search("do not cross|splits them", show(STAGED, 32, ("data",)))


def test_islands_that_are_stages_each_read_the_whole_batch(show):
    islands = load_job(pages.manifest_on("islands.md"))
    text = show(islands, 64, microbatches=8)
    assert "A pipeline of 3 stages over the islands" in text
    assert "20.0%" in text
    assert "Island 2 has rows 0-63" in text
    assert "pipeline" not in show(islands, 48)


@pytest.mark.parametrize(
    ("planned", "asked", "words"),
    [
        (job(**TWO_SLICES), {"microbatches": 4}, "data=16 has no axis stage"),
        (STAGED, {"microbatches": 3}, "over 4 data shards; use 2 or 4 for microbatches"),
        (STAGED, {"microbatches": 1, "rounds": 2}, "multiple of the 2 stages, and is 1; use 2"),
    ],
)
def test_a_pipeline_that_would_be_refused_is_refused_in_the_plan(show, planned, asked, words):
    with pytest.raises(Invalid, match=words):
        show(planned, 32, ("data",), **asked)
