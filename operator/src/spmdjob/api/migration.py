"""Brings a status that an earlier release stored up to date.

Such a status may hold three facts only in fields for display. This is the one place that reads
them there. A status that has the facts is left as it is.
"""

from spmdjob.api.status import Phase, Stall, Status


def migrated(status: Status) -> Status:
    recovery = status.recovery
    found: dict[str, object] = {}
    if status.phase is Phase.STARTING and status.reason == "Launching":
        found["confirming"] = True
    if recovery.stall is None and (shown := status.condition("NoProgress")):
        collecting = shown.reason == "CollectingStacks"
        found["stall"] = Stall(since=shown.last_transition_time, collecting=collecting)
    if recovery.straggler is None and (shown := status.condition("Straggler")):
        found["straggler"] = shown.message.removeprefix("host ").partition(" ")[0]
    if not found:
        return status
    return status.model_copy(update={"recovery": recovery.model_copy(update=found)})
