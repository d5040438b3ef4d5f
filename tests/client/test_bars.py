"""A progress bar's way from the supervisor, through a container's log, to the terminal."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd_supervisor.command.redraws import Redraws
from spmdjob.cli.views.bars import Bars, drawn
from spmdjob.client import HostId, LogLine
from tests.client.test_pod_log import Kubelet, lines_from, pod_log

HOST = (HostId(0, 0),)


def logged(chunks, *, gap, line_end="\r\n"):
    """As the client reads chunks that came so many seconds apart. containerd drops `line_end`."""
    redraws, written, kubelet = Redraws(), b"", Kubelet()
    for number, chunk in enumerate(chunks):
        written += redraws.passing(chunk.encode(), number * gap)
        written += redraws.breaking((number + 1) * gap)
    for number, text in enumerate(written.decode().replace(line_end, "\n").split("\n")[:-1]):
        kubelet.print(1 + number / 1000, text)
    return [line for _, line in lines_from(pod_log(), kubelet)]


@pytest.mark.parametrize("line_end", ["\r\n", "\n"], ids=["containerd", "CRI-O"])
@pytest.mark.parametrize("form", ["\r{}%", "{}%\r"])
def test_a_bar_gives_a_line_a_second_and_its_last_state_stays(form, line_end):
    lines = logged([*map(form.format, range(21)), "\n"], gap=0.125, line_end=line_end)
    assert [(drawn(line.text), line.unfinished) for line in lines] == [
        ("1%", True),
        ("9%", True),
        ("17%", True),
        ("20%", False),
    ]


def test_a_bar_below_another_moves_too_and_the_cursor_stays_ours():
    inner = [f"\n\rbatch {number}\x1b[A" for number in range(30)]
    lines = logged(["\repoch 0", *inner, "\repoch 1\n"], gap=0.1)
    assert {drawn(line.text) for line in lines if line.unfinished} == {
        f"batch {number}" for number in range(29)
    }
    assert [drawn(x.text) for x in Bars(in_place=True).sift(lines)] == ["epoch 0", "epoch 1"]


def test_output_with_no_bar_is_not_touched():
    lines = logged(["loading", "...", "done\r\n", "a\n\nb\n"], gap=5)
    assert [line.text for line in lines] == ["loading...done", "a", "", "b"]


@given(st.lists(st.text("ab\r\n", min_size=1, max_size=5)), st.sampled_from([0.01, 0.3, 2]))
def test_the_finished_lines_are_those_that_a_terminal_would_leave(chunks, gap):
    chunks = [*chunks, "end\n"]
    rows = "".join(chunks).split("\n")[:-1]
    shown = Bars(in_place=True).sift(logged(chunks, gap=gap))
    assert [drawn(line.text) for line in shown] == [drawn(row) for row in rows]


def test_on_a_terminal_a_bar_stays_below_the_other_streams_lines():
    bars, other = Bars(in_place=True), (HostId(0, 1),)
    states = [LogLine(HOST, "\r1%", 0, True), LogLine(HOST + other, "\r2%", 1, True)]
    assert [line.text for line in bars.sift([*states, LogLine(HOST, "note", 2)])] == ["note"]
    assert [(line.hosts, line.text) for line in bars.moving()] == [(HOST + other, "2%")]
    assert len(list(bars.sift([LogLine(HOST, "\r100%", 3)]))) == 1
    assert [line.hosts for line in bars.moving()] == [other]


def test_in_a_pipe_a_long_bar_is_shown_less_and_less_often():
    states = [LogLine(HOST, f"\r{second}", second, True) for second in range(3600)]
    times = [line.time for line in Bars(in_place=False).sift(states)]
    assert times[:10] == list(range(10))
    assert (len(times) < 120, times[-1] - times[-2]) == (True, 60)
