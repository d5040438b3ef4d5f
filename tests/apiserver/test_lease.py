"""One replica leads at a time. The tests set the Lease's times."""

import asyncio
import contextlib
import queue

import pytest

from spmdjob.cluster import lease
from tests.apiserver.line import Line
from tests.apiserver.operating import until
from tests.apiserver.server import OPERATOR
from tests.jobs import eventually


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(lease, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_RELEASE_SECONDS", 120)


class Replica:
    def __init__(self, line, namespace, name):
        self.answers, self.losses = [], queue.Queue()
        api = line.api(OPERATOR, lambda *answer: self.answers.append(answer))
        self.lease = lease.Lease(api, namespace.name, "lease", name)

    async def lead(self):
        await self.lease.acquire()
        self.lease.keep(on_loss=self.losses.put)

    async def aclose(self):
        await self.lease.aclose()


def replica(line, namespace, name):
    return contextlib.aclosing(Replica(line, namespace, name))


def path(namespace):
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace.name}/leases/lease"


def holder(namespace):
    return namespace.admin.get(path(namespace))["spec"]["holderIdentity"]


async def test_of_two_that_start_at_once_one_leads_until_it_lets_go(line, namespace):
    async with replica(line, namespace, "a") as a, replica(line, namespace, "b") as b:
        tasks = {asyncio.create_task(a.lead()): a, asyncio.create_task(b.lead()): b}
        (won,), (waiting,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        first = holder(namespace)
        await until(lambda: len(tasks[waiting].answers) > 10)
        assert (waiting.done(), holder(namespace)) == (False, first)
        await tasks[won].lease.release()
        assert holder(namespace) != first
        await waiting
        assert {first, holder(namespace)} == {"a", "b"}
        await tasks[waiting].lease.release()
        assert (holder(namespace), a.losses.qsize(), b.losses.qsize()) == ("", 0, 0)


async def test_it_is_renewed_while_a_job_holds_the_loop(line, namespace):
    async with replica(line, namespace, "a") as a:
        await a.lead()
        eventually(lambda: a.answers.count(("PUT", 200)) > 3, pause=0.02)
        assert (holder(namespace), a.losses.qsize()) == ("a", 0)
        await a.lease.release()


async def test_a_leader_that_is_cut_off_gives_up_while_a_job_holds_its_loop_and_is_succeeded(
    line, namespace, socket_file, monkeypatch
):
    with contextlib.closing(Line(socket_file)) as other_line:
        async with replica(line, namespace, "a") as a, replica(other_line, namespace, "b") as b:
            await a.lead()
            monkeypatch.setattr(lease, "_RENEW_WITHIN_SECONDS", 0.2)
            a.answers.clear()
            await until(lambda: ("PUT", 200) in a.answers or a.losses.qsize())
            line.cut()
            assert str(a.losses.get(timeout=120)) == "the Lease could not be renewed in time"
            assert holder(namespace) == "a"
            monkeypatch.setattr(lease, "_DURATION_SECONDS", 1)
            await b.lease.acquire()
            assert holder(namespace) == "b"


async def test_a_leader_whose_lease_is_taken_gives_up_and_leaves_it_alone(admin, line, namespace):
    async with replica(line, namespace, "a") as a:
        await a.lead()
        admin.send("PATCH", path(namespace), {"spec": {"holderIdentity": "b"}})
        assert str(a.losses.get(timeout=120)) == "the Lease was taken by b"
        await a.lease.release()
        assert holder(namespace) == "b"


def test_a_leader_gives_up_well_before_another_may_take_over():
    assert lease._RENEW_WITHIN_SECONDS + 5 <= lease._DURATION_SECONDS
