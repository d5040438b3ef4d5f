"""Clears the test cluster for a run, and puts it back.

The scheduler and the controller manager are paused, since on a small machine they would take the
cores to react to pods that are not real, and the chart's operator makes way for ours. A process of
its own does this, and undoes it when its input closes, so even a run that is killed is cleared up.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.scale.client import Client
from benchmarks.scale.hosts import ADDRESSES
from benchmarks.scale.kubelets import LABEL
from benchmarks.scale.process import KUBECTL, NODE
from spmdjob.api.base import API_VERSION, PLURAL
from tests.testcluster.commands import daemon_pid, retry, run
from tests.testcluster.layout import CONTROL_PLANE


@contextlib.contextmanager
def cleared_stage() -> Iterator[None]:
    pipe, command = subprocess.PIPE, [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as keeper:
        if keeper.stdout.readline():
            yield
    if keeper.returncode:
        raise RuntimeError("the test cluster could not be cleared, or put back")


async def empty(client: Client, namespace: str) -> None:
    """What else a job owns goes with the namespace."""
    await client.delete_all(f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}")
    await client.delete_all(f"/api/v1/namespaces/{namespace}/pods")


async def _remove_what_is_left() -> None:
    async with contextlib.aclosing(Client()) as client:
        for namespace in await client.names("/api/v1/namespaces", LABEL):
            await empty(client, namespace)
            await client.send("DELETE", f"/api/v1/namespaces/{namespace}")
        await client.delete_all("/api/v1/nodes", LABEL)


def _keep() -> None:
    deployment = "deployment/spmdjob"
    replicas = run(*KUBECTL, "get", deployment, "--output=jsonpath={.spec.replicas}")
    with contextlib.ExitStack() as undo:
        undo.callback(retry, *KUBECTL, "rollout", "status", deployment)
        undo.callback(retry, *KUBECTL, "scale", deployment, f"--replicas={replicas}")
        run(*KUBECTL, "scale", deployment, "--replicas=0")
        run(*KUBECTL, "wait", "--for=delete", "pods", "--all", "--timeout=2m")
        for daemon in ("kube-scheduler", "kube-controller-manager"):
            undo.callback(os.kill, daemon_pid(daemon), signal.SIGCONT)
            os.kill(daemon_pid(daemon), signal.SIGSTOP)
        for ip, route in [
            (["ip"], ["local", ADDRESSES, "dev", "lo"]),
            (["ip", "-netns", NODE], [ADDRESSES, "via", CONTROL_PLANE]),
        ]:
            run(*ip, "route", "replace", *route)
            undo.callback(run, *ip, "route", "delete", *route)
        undo.callback(lambda: asyncio.run(_remove_what_is_left()))
        print("cleared", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _keep()
