"""Silence is believed only after 20 s, so these jobs fall silent together and share that wait."""

import contextlib
import signal

import pytest

from tests.ssh.user import User, brief, trainer
from tests.sshhosts import Rig, obstacle

pytestmark = pytest.mark.slow
ELASTIC = {
    "slices": 2,
    "minSlices": 1,
    "restart": {"maxRestarts": 0, "shrinkAfterSeconds": 1},
    "command": trainer("say('attempt', attempt, 'has size', os.environ['SPMD_NUM_SLICES'])"),
}


class Scene:
    """A job that runs on vm0 and vm1. What has been done to it lasts until `mend`."""

    def __init__(self, stack, hosts=2, **spec):
        self.user = User(stack.enter_context(Rig(hosts)))
        self.job = self.user.run(on="vm0,vm1", **spec)
        self.job.prints(" are running")
        # Each island's host is process 0, so they leave one mark.
        self.user.sees_attempt(0, hosts=1 if spec.get("islands") else 2)
        self._holes = stack.enter_context(contextlib.ExitStack())
        self.mend = self._holes.close

    def cut_off(self, *numbers):
        self._holes.enter_context(self.user.rig.black_hole(*(self.user.hosts[n] for n in numbers)))


@pytest.fixture(scope="module")
def scenes():
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        asleep = Scene(stack, hosts=3, slices=2)
        asleep.cut_off(0, 1)
        hidden = Scene(stack, **ELASTIC)
        hidden.cut_off(1)
        off = Scene(stack, **ELASTIC)
        off.user.hosts[0].power_off()
        gone = Scene(stack, startTimeoutSeconds=10)
        gone.user.hosts[1].power_off()
        # Its deadline passes while its command is frozen, long after its hosts have finished.
        frozen = Scene(stack, activeDeadlineSeconds=20)
        frozen.job.process.send_signal(signal.SIGSTOP)
        frozen.cut_off(0, 1)
        frozen.user.mark("end")
        island = Scene(stack, islands=True, slices=2, minSlices=1)
        island.user.hosts[1].power_off()
        yield {
            "asleep": asleep,
            "hidden": hidden,
            "off": off,
            "gone": gone,
            "frozen": frozen,
            "island": island,
        }


def test_a_laptop_that_falls_silent_is_replaced_and_on_its_return_sees_the_end(scenes):
    scene = scenes["asleep"]
    user, job = scene.user, scene.job
    user.mark("crash.0.0")
    # The second controller goes through vm2, and so is not cut off.
    for host in user.hosts[:2]:
        user.rig.laptop.configure(f"via-{host.name}", HostName=host.address, ProxyJump="vm2")
    other = user.start("wait", "job", "--ssh", "via-vm0,via-vm1", "--json", env=user.elsewhere())
    user.sees_attempt(1, hosts=2)
    job.prints("no host answers")
    scene.mend()
    job.prints("host 0 begins attempt 1")
    user.mark("end")
    for command in (job, other):
        assert (command.ends(0).status["attempt"], command.status["restarts"]) == (1, 1)
    user.sees_nothing_running()


def test_an_elastic_job_goes_on_without_a_host_that_is_off_and_grows_when_it_is_back(scenes):
    user, job = scenes["off"].user, scenes["off"].job
    job.prints("attempt 1 has size 1")
    user.sees_attempt(1, hosts=1)
    user.hosts[0].boot()
    job.prints("attempt 2 has size 2")
    user.mark("end")
    assert [resize["reason"] for resize in job.ends(0).status["resizes"]] == ["Shrunk", "Grew"]
    assert user.marked("saved.1.*") == ["saved.1.0"]
    user.sees_nothing_running()


def test_a_host_that_stays_off_past_the_start_timeout_ends_the_job_with_exit_3(scenes):
    user, job = scenes["gone"].user, scenes["gone"].job
    assert "vm1" in job.ends(3).status["message"]
    user.sees_nothing_running()


def test_a_host_that_only_the_laptop_cannot_reach_is_named_and_nothing_restarts(scenes):
    scene = scenes["hidden"]
    user, job = scene.user, scene.job
    job.prints("ssh does not reach job-1-0")
    user.sees_steps()
    scene.mend()
    user.mark("end")
    assert (job.ends(0).status["attempt"], job.status["failures"]) == (0, [])
    assert "host 1 is done" in job.log


def test_a_laptop_that_wakes_judges_nothing_by_what_it_heard_before_it_slept(scenes):
    scene = scenes["frozen"]
    scene.user.until(lambda: not any("--keep" in str(h.processes()) for h in scene.user.hosts))
    scene.job.process.send_signal(signal.SIGCONT)
    scene.mend()
    assert scene.job.ends(0).status["phase"] == "Succeeded"


def test_an_island_that_no_other_reaches_is_lost_and_holds_up_no_stop(scenes):
    user, job = scenes["island"].user, scenes["island"].job
    job.prints("on node vm1 was lost")
    job.process.send_signal(signal.SIGINT)
    assert [brief(one) for one in job.ends(130).status["failures"]] == [
        ("Infrastructure", "NodeLost", "vm1")
    ]
    assert job.status["phase"] == "Suspended"
    assert "could not be told to stop" in job.log
    user.sees_nothing_running()
