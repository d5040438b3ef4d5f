"""Says what a job is waiting for, most telling reason first."""

from spmd_supervisor import wire
from spmdjob.api.shape import HostId
from spmdjob.api.status import Status
from spmdjob.gang.world import World, name_hosts

# Waits that need nobody's attention.
CREATING, REPLACING, BACK_OFF, STARTING, LAUNCHING = ROUTINE = (
    "CreatingPods",
    "ReplacingPods",
    "BackOff",
    "WaitingForHosts",
    "Launching",
)
_UNREACHABLE_SECONDS = 10


def why_waiting(
    job_name: str, status: Status, world: World, unready: list[HostId]
) -> tuple[str, str]:
    """A reason and a message."""
    if world.refusal is not None:
        return "OverQuota" if world.refusal.over_quota else "Refused", world.refusal.message
    pods = [world.hosts[host_id].pod for host_id in sorted(unready)]
    if obstacle := next((pod.obstacle for pod in pods if pod.obstacle), None):
        alike = [pod.id for pod in pods if pod.obstacle and pod.obstacle.reason == obstacle.reason]
        return obstacle.reason, f"{name_hosts(job_name, alike)} {obstacle.summary}"
    if leaving := [pod.id for pod in pods if pod.deleted]:
        return REPLACING, f"waiting for the old pods of {name_hosts(job_name, leaving)} to end"
    if message := unreachable_message(job_name, world):
        return "HostsUnreachable", message
    if backing_off(status, world):
        return BACK_OFF, status.recovery.move or f"backing off before attempt {status.attempt}"
    if len(world.hosts) < world.shape.hosts:
        return CREATING, "creating pods"
    return STARTING, f"waiting for {name_hosts(job_name, unready)} to join"


def backing_off(status: Status, world: World) -> bool:
    return world.now < (status.recovery.not_before or 0)


def unreachable_message(job_name: str, world: World) -> str | None:
    silent = [i for i, h in world.hosts.items() if h.silent_for(world.now) > _UNREACHABLE_SECONDS]
    if not silent:
        return None
    return (
        f"the operator cannot reach {name_hosts(job_name, silent)} on TCP port {wire.PORT} "
        f"({world.hosts[min(silent)].link_error}); if there is a NetworkPolicy or a service mesh, "
        "let the operator's pods through"
    )


def running_message(status: Status, world: World) -> str:
    hosts = "1 host is" if world.shape.hosts == 1 else f"{world.shape.hosts} hosts are"
    return f"{hosts} running" + (f" attempt {status.attempt}" if status.attempt else "")
