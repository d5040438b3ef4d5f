"""The operator under measure: the chart's command and service account, in a process of our own.

It runs in the network of the node `plain`, so that its packets cross the cluster's bridge.
"""

import asyncio
import contextlib
import gc
import json
import os
import resource
import runpy
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp

from spmdjob.cluster.monitoring.probes import PORT
from tests.testcluster import pki
from tests.testcluster.commands import run
from tests.testcluster.control_plane import AUDIT_LOG
from tests.testcluster.layout import API_SERVICE, LOGS, NODES
from tests.testcluster.lifecycle import OPERATOR_NAMESPACE

NODE = "plain"
# It ends with its parent, however that ends.
ON_THE_NODE = ["setpriv", "--pdeathsig", "KILL", "nsenter", f"--net=/run/netns/{NODE}"]
KUBECTL = ["kubectl", f"--namespace={OPERATOR_NAMESPACE}"]
_START_SECONDS = 120
_WRITES = ("create", "update", "patch", "delete", "deletecollection")


def token() -> str:
    return run(*KUBECTL, "create", "token", "spmdjob").strip()


class Operator:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process, self._proc = process, Path(f"/proc/{process.pid}")

    def seconds(self) -> float:
        """Of CPU."""
        threads = self._proc.glob("task/*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def megabytes(self, *, peak: bool = False) -> float:
        lines = (self._proc / "status").read_text().splitlines()
        fields = dict(line.split(":", 1) for line in lines)
        return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) * 1024 / 1e6

    def open_files(self) -> int:
        return len(os.listdir(self._proc / "fd"))

    async def share(self, seconds: float) -> float:
        """Of a core, over the next so many seconds."""
        before = self.seconds()
        await asyncio.sleep(seconds)
        return (self.seconds() - before) / seconds

    async def census(self) -> tuple[int, int]:
        """Its asyncio tasks, and the objects that its garbage collector tracks."""
        self._process.send_signal(signal.SIGUSR1)
        tasks, objects = map(int, (await self._process.stdout.readline()).split())
        return tasks, objects


class Writes:
    """The operator's from now on, by the API server's audit log. Its Lease is left out there."""

    def __init__(self) -> None:
        self._start = AUDIT_LOG.stat().st_size

    def count(self) -> int:
        with AUDIT_LOG.open("rb") as log:
            log.seek(self._start)
            return sum(json.loads(line)["verb"] in _WRITES for line in log if line.endswith(b"\n"))


@contextlib.asynccontextmanager
async def running_operator() -> AsyncIterator[Operator]:
    """From when it watches jobs."""
    deployment = json.loads(run(*KUBECTL, "get", "deployment/spmdjob", "--output=json"))
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    command = [*ON_THE_NODE, "unshare", "--mount", sys.executable, "-m", __name__, *arguments]
    with (LOGS / "measured-operator").open("ab") as log:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, stderr=log
        )
    try:
        process.stdin.write(token().encode())
        process.stdin.close()
        deadline = time.monotonic() + _START_SECONDS
        while not await _leads():
            if process.returncode is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the operator did not become ready; see {log.name}")
            await asyncio.sleep(0.2)
        yield Operator(process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _leads() -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.ClientSession(f"http://{NODES[NODE].address}:{PORT}") as session:
            metrics = await (await session.get("/metrics")).text()
            return "_leader 1.0" in metrics and (await session.get("/readyz")).ok
    return False


def _act_as_in_a_pod() -> None:
    """In a mount namespace of its own."""
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    account = Path("/run/secrets/kubernetes.io/serviceaccount")
    account.mkdir(parents=True)
    (account / "token").write_text(sys.stdin.read())
    (account / "ca.crt").write_text(pki.CA.read_text())
    with tempfile.NamedTemporaryFile("w", dir="/run", delete=False) as hosts:
        print(API_SERVICE, "kubernetes.default.svc", file=hosts)
    run("mount", "--bind", hosts.name, "/etc/hosts")
    os.environ.clear()
    os.environ |= {"KUBERNETES_SERVICE_HOST": API_SERVICE, "KUBERNETES_SERVICE_PORT": "443"}
    # As containerd 2 starts a container.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))


def _tell_census(*_: object) -> None:
    gc.collect()
    print(len(asyncio.all_tasks()), len(gc.get_objects()), flush=True)


if __name__ == "__main__":
    _act_as_in_a_pod()
    signal.signal(signal.SIGUSR1, _tell_census)
    runpy.run_module("spmdjob.cluster", run_name="__main__")
