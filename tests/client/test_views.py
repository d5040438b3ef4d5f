"""What the command shows, for jobs that the decision function has really led through failures."""

import subprocess
import sys

import pytest
import typer
from markdown_it import MarkdownIt

from spmdjob.cli import flags
from spmdjob.cli.choosing import choose_hosts
from spmdjob.cli.views.narration import ending
from spmdjob.cli.views.overview import overview
from spmdjob.cli.views.status import status_page
from spmdjob.cli.views.summary import job_summary
from spmdjob.cli.views.words import host_list
from spmdjob.client import HostId, Invalid
from spmdjob.decide.world import Instance, Obstacle
from tests.jobs import job
from tests.unit.rig import Rig

HOSTILE = "[red]a[/red] \x1b[2J ``` <img src=x> | [link](x)"


def page(rig, width=80):
    pods = {host_id: host.instance for host_id, host in rig.hosts.items()}
    return status_page(rig.job, pods, rig.now, width).plain


def test_status_gives_the_pace_and_where_the_time_went():
    rig = Rig()
    rig.step(1)
    rig.decide(after=25)
    rig.step(151)
    rig.decide(after=75)
    text = page(rig)
    assert "step 151, 2 steps a second" in text
    assert f"  {'█' * 48}{'░' * 16}\n  █ training 75 s   ░ starting 25 s\n" in text


def test_a_pods_words_stay_text_in_status_list_and_summary():
    rig = Rig(restart={"maxRestarts": 0})
    rig.fail(1, HOSTILE, detail=f"Traceback:\n```\n# {HOSTILE}")
    rig.settle(after=5)
    listed = overview([rig.job], rig.now, None, namespaces=False).plain
    summary = job_summary(rig.job, ending(rig.status, 5))
    for text in (page(rig), listed, summary):
        assert HOSTILE.replace("\x1b", "\\x1b") in text
        assert "\x1b" not in text
    rendered = MarkdownIt("commonmark").render(summary)
    assert not any(tag in rendered for tag in ("<img", "<a ", "<h1"))
    assert "job-0-1 on node-0-1: failed first" in page(rig)


@pytest.mark.parametrize("width", [60, 80, 200])
@pytest.mark.parametrize(("slices", "hosts"), [(1, 1000), (250, 4), (16, 64), (4, 2240)])
def test_the_map_of_a_large_job_fits_a_screen_and_names_the_odd_host(slices, hosts, width):
    large = job(slices=slices, hosts=hosts)
    pods = {i: Instance(i, "", 0, 0, "n", running=True) for i in large.spec.shape.host_ids()}
    odd = HostId(slices // 2, 3)
    pods[odd] = Instance(odd, "", 0, 0, "bad", obstacle=Obstacle("ImagePull", ""))
    lines = status_page(large, pods, 0, width).plain.partition("Hosts")[2].splitlines()
    assert len(lines) <= 20
    assert max(map(len, lines)) <= width
    assert lines[0] == f"  ● {slices * hosts - 1:,} up  ○ 1 waiting"
    assert lines[-1] == f"  {odd.name('job')} on bad: waiting (ImagePull)"
    drawn = "".join(lines[1:-1])
    folded = sum(int(x.split()[1].replace(",", "")) for x in lines if "more like" in x)
    assert (drawn.count("●") + folded, drawn.count("○")) == (slices * hosts - 1, 1)


@pytest.mark.parametrize(
    ("hosts", "slices", "chosen"),
    [
        (None, None, "job-[0-2]-[0-7]"),
        (["0,2", "4..6"], ["1"], "job-1-[0,2,4-6]"),
        (["job-0-1,job-2-7"], None, "job-0-1,job-2-7"),
        (["3"], ["0,2"], "job-[0,2]-3"),
    ],
)
def test_hosts_are_chosen_and_listed(hosts, slices, chosen):
    assert host_list("job", choose_hosts(job(slices=3, hosts=8), hosts, slices)) == chosen


@pytest.mark.parametrize("word", ["8", "0-1", "3..1", "", "other-0-1"])
def test_a_host_that_is_not_there_is_refused(word):
    with pytest.raises(Invalid, match=r"such as job-2-7, or an index or a range within 0\.\.7"):
        choose_hosts(job(slices=3, hosts=8), [word], None)


def test_durations():
    assert [flags.seconds(text) for text in ("90", "1.5m", "1h30m", "2d")] == [90, 90, 5400, 172800]
    for wrong in ("", "0", "-1", "5 min", "1ms", "nan"):
        with pytest.raises(typer.BadParameter):
            flags.seconds(wrong)


def test_the_clusters_flags_may_stand_before_the_verb():
    words = ["-n", "a", "--context=b", "exec", "job", "--", "-n"]
    assert flags.verb_first(words) == ["exec", "-n", "a", "--context=b", "job", "--", "-n"]


def test_help_loads_nothing_heavy():
    program = "import sys, spmdjob.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"kubernetes", "aiohttp", "pydantic", "numpy", "yaml", "rich"} & set(loaded)
