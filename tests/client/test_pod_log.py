"""Reading a log in several requests, against a stand-in that cuts it as the kubelet does."""

import asyncio
from datetime import datetime

import pytest

from spmdjob.client import HostId
from spmdjob.client.pod_log import PodLog
from spmdjob.pods.status import Pod
from tests.jobs import job


class Kubelet:
    def __init__(self):
        self.lines = []

    def print(self, second, text):
        self.lines.append(f"2026-01-01T00:00:{second:012.9f}Z {text}\n")

    async def chunks(self, path, query):
        since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z"))
        lines = self.lines[-int(query["tailLines"]) :] if "tailLines" in query else self.lines
        body = "".join(x for x in lines if datetime.fromisoformat(x.split()[0]) >= since).encode()
        for start in range(0, len(body), 7):
            yield body[start : start + 7]


def lines_from(log, kubelet):
    async def lines():
        return [entry async for batch in log.read(kubelet, follow=True) for entry in batch]

    return asyncio.run(lines())


def read(log, kubelet):
    return [(attempt, line.text) for attempt, line in lines_from(log, kubelet)]


def pod_log(tail=None):
    return PodLog(job(), Pod(HostId(0, 0), "uid", 0, 0, running=True), tail)


def test_a_new_request_repeats_no_line_and_loses_none():
    log, kubelet = pod_log(), Kubelet()
    for second, text in [(1, "old"), (9.5, "é"), (9.6, "same"), (9.6, "same")]:
        kubelet.print(second, text)
    assert [text for _, text in read(log, kubelet)] == ["old", "é", "same", "same"]
    # The other stream's stamps may lag a little.
    for second, text in [(9.6, "same"), (8.9, "late"), (20, "cut spmdjob: attempt 2 starts")]:
        kubelet.print(second, text)
    assert read(log, kubelet) == [(0, "same"), (0, "late"), (2, "cut spmdjob: attempt 2 starts")]
    assert read(log, kubelet) == []


@pytest.mark.parametrize("past", [0, 3])
def test_a_tail_limits_only_the_past(past):
    log, kubelet = pod_log(tail=0), Kubelet()
    for number in range(past):
        kubelet.print(1 + number / 10, "past")
    read(log, kubelet)
    kubelet.print(2, "a")
    kubelet.print(3, "b")
    assert read(log, kubelet) == [(0, "a"), (0, "b")]
