"""The moment between the order to run and the phase Running.

A supervisor answers about a second before the kubelet says that it runs. Its processes need not
wait for that, but the status does, so that `kubectl logs` works once a job is Running or has ended.
"""

from spmdjob.api.status import Phase, Status
from spmdjob.gang.conditions import in_phase, with_recovery
from spmdjob.gang.waiting import LAUNCHING, running_message
from spmdjob.gang.world import World

# A kubelet can fail while the training on its node goes on.
_PATIENCE_SECONDS = 10


def launch(status: Status, world: World) -> Status:
    status = with_recovery(status, waiting_since=world.now, has_run=True)
    if status.phase is Phase.RESTARTING:
        return _running(status, world)
    status = in_phase(status, Phase.STARTING, LAUNCHING, running_message(status, world))
    return await_kubelets(status, world)


def await_kubelets(status: Status, world: World) -> Status:
    unconfirmed = any(host.connected and not host.pod.running for host in world.hosts.values())
    if unconfirmed and world.now < (status.recovery.waiting_since or 0) + _PATIENCE_SECONDS:
        return status
    return _running(status, world)


def is_launching(status: Status) -> bool:
    return status.phase is Phase.STARTING and status.reason == LAUNCHING


def is_launched(status: Status) -> bool:
    return status.phase is Phase.RUNNING or is_launching(status)


def _running(status: Status, world: World) -> Status:
    status = with_recovery(status, waiting_since=None)
    return in_phase(status, Phase.RUNNING, "Running", running_message(status, world))
