"""What the command and the metrics show of jobs with minSlices or islands."""

from dataclasses import replace

import pytest

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import Report, Resume, Standing
from spmdjob.access.hosts import foremost
from spmdjob.api.status import Status
from spmdjob.cli.choosing import choose_hosts
from spmdjob.cli.views import narration
from spmdjob.cli.views.overview import overview
from spmdjob.cli.views.words import host_list
from spmdjob.cluster.monitoring.tally import standing, tally_between
from spmdjob.manifest.loading import load_job
from tests.client.test_views import page
from tests.jobs import manifest, mesh
from tests.unit.rig import Rig


class Watched(Rig):
    """It keeps what the metrics count, and what a local run would say."""

    def __init__(self, **spec):
        self.tallies, self.said = [], ""
        super().__init__(hosts=1, slices=3, restart={"shrinkAfterSeconds": 5}, **spec)

    def decide(self, after=0.0):
        before, told = self.status or Status(), len(self.events)
        self.tallies.append(tally_between(self.shape, before, super().decide(after)))
        lines = (narration.local_event_lines(self.job, event) for event in self.events[told:])
        self.said += "".join(text.plain for text in lines)
        return self.status

    def until(self, holds, without=None):
        """The hosts do as they are told, and each pass is a step. One slice may have no pod."""
        for _ in range(100):
            if holds(self.decide(after=1)):
                return
            self.actions = replace(
                self.actions, create=[i for i in self.actions.create if i.slice != without]
            )
            self.obey()
        raise AssertionError(self.status)

    def obey(self):
        for instance in self.actions.delete:
            del self.hosts[instance.id]
        for host_id in self.actions.create:
            self.create(host_id)
        for host_id, host in self.hosts.items():
            order, number = self.actions.order_of(host_id.slice), self.ids.index(host_id)
            if order.action != wire.RUN:
                self.report(number, state=wire.IDLE)
            elif not (host.report.attempt == order.attempt and host.report.failure):
                step, live = int(self.now), Standing(live=True)
                report = Report(
                    order.attempt, wire.RUNNING, step=step, advanced=True, standing=live
                )
                resume = Resume(wire.ISLAND if order.attempt else wire.NOTHING, step)
                self.host(number, report=replace(report, source=wire.RUNTIME, resume=resume))

    def counted(self, name):
        return [one for tally in self.tallies for one in getattr(tally, name)]


def test_a_job_without_its_first_slice_is_shown_and_counted_at_its_size():
    rig = Watched(minSlices=1)
    del rig.hosts[rig.ids[0]]
    rig.until(lambda status: status.size == 2 and status.step, without=0)
    text = page(rig)
    assert "1 to 3 x cpu, 1 host each, mesh data=3 on all 3" in text
    assert "on 2 of 3 slices (1-2), with the mesh data=2\n" in text
    assert "ago: shrank from 3 slices to 2: slice 0 was lost" in text
    assert " 2/3 " in overview([rig.job], rig.now, None, namespaces=False).plain
    now = standing(rig.job)
    assert (now.chips, now.slices, now.wanted_slices, now.warnings) == (2, 2, 3, ())

    def chosen(hosts=None, slices=None):
        return host_list("job", choose_hosts(rig.job, hosts, slices, spares=False))

    assert (chosen(), chosen(["0"])) == ("job-[1-2]-0", "job-[1-2]-0")
    assert (chosen(["job-0-0"]), chosen(slices=["0"])) == ("job-0-0", "job-0-0")
    assert foremost(rig.job, rig.ids, 1) == [(1, 0)]

    rig.until(lambda _: rig.ids[0] in rig.hosts)
    assert "● 2 up  ◌ 1 spare" in page(rig)
    rig.until(lambda status: status.size == 3)
    assert (rig.counted("resizes"), len(rig.counted("restarts"))) == (["Shrunk", "Grew"], 1)
    assert "the job grows from 2 to 3 slices\n" in rig.said
    assert "grew from 2 to 3 slices, with slice 0\n" in rig.said
    assert "Ctrl-C" not in rig.said


def test_each_islands_restarts_are_shown_and_counted_once():
    rig = Watched(minSlices=1, islands=True)
    rig.until(lambda status: status.step)
    for island, attempt in [(2, 1), (2, 2), (0, 1)]:
        rig.fail(island)
        rig.decide()
        assert f"job-{island}-0 on node-{island}-0: failed first" in page(rig)
        assert f"island {island}, attempt {attempt - 1}, 0 s ago: host job-{island}-0" in page(rig)
        rig.until(lambda s, i=island, n=attempt: (own := s.islands[i]).attempt == n and own.step)
    assert rig.counted("restarts") == [("Workload", "Exception")] * 3
    assert (rig.counted("origins"), len(rig.counted("recoveries"))) == (["Island"] * 3, 3)
    rows = page(rig).partition("Islands\n")[2].splitlines()
    assert [row.partition("attempt ")[2][0] for row in rows[:3]] == ["1", "0", "2"]
    assert "from another island" in rows[0]
    assert "after 3 island restarts" in narration.ending(rig.status, 1).words


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ({"mesh": mesh(data=4)}, "give one axis the size -1"),
        ({"mesh": mesh(data=-1, model=4)}, "lower the other axes' sizes or slices"),
        ({"mesh": mesh(data=-1, model=2)}, None),
        ({"mesh": mesh(data=1), "islands": True}, None),
        ({"mesh": mesh(data=4), "minSlices": 4}, None),
    ],
)
def test_a_minimum_that_the_mesh_makes_useless_is_remarked_on(spec, fix):
    remarks = []
    load_job(manifest(**{"slices": 4, "minSlices": 2} | spec), remark=remarks.append)
    useless = "minSlices is 2, but the mesh fits no fewer than 4 slices"
    expected = f"the manifest: {useless}, so the job will need them all; {fix}"
    assert remarks == [expected] * bool(fix)
