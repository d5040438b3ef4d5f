"""The moment between the order to run and the phase Running.

A supervisor may answer a second before its backend says that it runs. Its processes need not wait
for that, but the status does, so that a job's logs can be read once it is Running or has ended.
"""

from spmdjob.api.status import Phase, Status
from spmdjob.decide import attempts
from spmdjob.decide.edits import in_phase, with_recovery
from spmdjob.decide.stages.explaining import CONFIRMING, running_message
from spmdjob.decide.world import World

# A backend can lose sight of a node while the training on it goes on.
_PATIENCE_SECONDS = 10


def start(status: Status, world: World) -> Status:
    status = with_recovery(attempts.opened(status), waiting_since=world.now, has_run=True)
    if status.phase is Phase.RESTARTING:
        return _running(status, world)
    status = in_phase(status, Phase.STARTING, CONFIRMING, running_message(status, world))
    return await_confirmation(with_recovery(status, confirming=True), world)


def await_confirmation(status: Status, world: World) -> Status:
    unconfirmed = any(host.connected and not host.instance.running for host in world.hosts.values())
    if unconfirmed and world.now < (status.recovery.waiting_since or 0) + _PATIENCE_SECONDS:
        return status
    return _running(status, world)


def has_started(status: Status) -> bool:
    return status.phase is Phase.RUNNING or status.recovery.confirming


def _running(status: Status, world: World) -> Status:
    status = with_recovery(status, waiting_since=None, confirming=False)
    return in_phase(status, Phase.RUNNING, "Running", running_message(status, world))
