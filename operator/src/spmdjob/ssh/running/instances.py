"""Reads what a host says of its supervisor into the few facts that decisions need. No I/O."""

import json
import signal

from spmd_supervisor.protocol import wire
from spmdjob.api.base import Json
from spmdjob.api.shape import HostId
from spmdjob.control import endings
from spmdjob.decide.failures import reasons
from spmdjob.decide.world import Evidence, Instance

_REBOOTED = Evidence(reasons.NODE_LOST, "its machine has rebooted", abrupt=True)
_VANISHED = Evidence(
    reasons.NODE_LOST, "its supervisor was killed with no notice", abrupt=True, suspect=True
)


def read_instance(host: HostId, node: str, stated: Json, grace_seconds: float) -> Instance:
    alive = bool(stated["alive"])
    ending = None if alive or stated.get("gave_up") else _ending(stated)
    return Instance(
        host,
        stated["uid"],
        stated["attempt"],
        stated["created"],
        node=node,
        address=node,
        running=alive,
        finished=not alive,
        deleted=stated.get("deleted", False),
        expired=stated.get("expired", False),
        grace_seconds=grace_seconds,
        wave=stated["wave"],
        disruption=ending if ending and ending.abrupt else None,
        ending=ending,
    )


def never_heard(host: HostId, node: str, wave: int, grace_seconds: float) -> Instance:
    """For a machine that this controller has not reached. For all it knows, the job runs there."""
    uid = f"unknown-{host.slice}-{host.host}"
    return Instance(host, uid, 0, 0, node, running=True, grace_seconds=grace_seconds, wave=wave)


def wiped(host: HostId, node: str) -> Instance:
    """For a machine that answers, and has lost the job's folder."""
    lost = Evidence(reasons.NODE_LOST, "its machine has lost the job's files", abrupt=True)
    uid = f"wiped-{host.slice}-{host.host}"
    return Instance(host, uid, -1, 0, node, finished=True, disruption=lost, ending=lost)


def last_report(stated: Json) -> wire.Report | None:
    """That which a supervisor has left on disk."""
    try:
        return wire.decode(wire.Report, json.dumps(stated["report"]).encode())
    except (KeyError, wire.WireError):
        return None


def _ending(stated: Json) -> Evidence:
    if "code" not in stated:  # Its keeper went with it.
        return _REBOOTED if stated["rebooted"] else _VANISHED
    code = stated["code"]
    if "report" in stated or stated.get("expired") or code == -signal.SIGTERM:
        if stated["rebooted"]:
            return Evidence(_REBOOTED.reason, _REBOOTED.summary)
        return endings.ENDED
    return endings.died(code)
