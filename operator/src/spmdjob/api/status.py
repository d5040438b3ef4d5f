"""What has become of a job. It is also all that the operator remembers, so it has no row per host.

The docstrings here are what `kubectl explain` prints.
"""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from spmd_supervisor.protocol import wire
from spmdjob.api.base import Model


def parse_time(value: Any) -> Any:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value


def format_time(seconds: float) -> str:
    text = datetime.fromtimestamp(round(seconds, 3), UTC).isoformat(timespec="milliseconds")
    return text.removesuffix("+00:00").removesuffix(".000") + "Z"


# Seconds since the epoch in Python, RFC 3339 in JSON.
Time = Annotated[
    float,
    BeforeValidator(parse_time),
    PlainSerializer(format_time, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class Phase(StrEnum):
    PENDING = "Pending"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def final(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


class FailureKind(StrEnum):
    WORKLOAD = "Workload"
    STALL = "Stall"
    INFRASTRUCTURE = "Infrastructure"


class Activity(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    TRAINING = "training"
    STALLED = "stalled"
    RESTARTING = "restarting"
    REDOING = "redoing"


class Start(StrEnum):
    WARM = "Warm"
    COLD = "Cold"


class Origin(StrEnum):
    NOTHING = wire.NOTHING
    CHECKPOINT = wire.CHECKPOINT
    SNAPSHOT = wire.SNAPSHOT
    PEER_SNAPSHOT = wire.PEER_SNAPSHOT
    ISLAND = wire.ISLAND


class Condition(Model):
    """One aspect of the job's state."""

    type: str
    """Complete, Failed, Finished (either ending), Reconciling and Stalled (for kstatus, where
    Stalled means failed), NoProgress, Straggler, HostsUnreachable, WaitingForIslands or
    OperatorError."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""
    last_transition_time: Time
    """When the status last changed."""


class Failure(Model):
    """Why an attempt ended."""

    attempt: int
    """The attempt that ended."""
    kind: FailureKind
    """Whose fault it was. Infrastructure is not charged to restart.maxRestarts."""
    slice: int | None = None
    """The slice of the host that failed first, or the island. Unset when none is to blame."""
    host: int | None = None
    """That host's index in its slice."""
    node: str | None = None
    """That host's node."""
    step: int | None = None
    """The step that the job had reached."""
    time: Time
    """When it happened."""
    reason: str
    """What happened, in one word, such as Exception, ExitCode, Signal, OOMKilled or NodeLost."""
    summary: str
    """What happened, in one line."""
    message: str = ""
    """The exception, the stacks or the end of the output."""
    exit_code: int | None = None
    """The command's exit code; 128 + N for signal N."""
    followers: int = 0
    """How many other hosts failed after it."""
    suspect: bool | None = None
    """Set on an eviction that the job's own use may have caused. It is charged if it repeats."""


class Attempt(Model):
    """How an attempt started."""

    attempt: int
    """Its number."""
    start: Start | None = None
    """Warm if every host started from a standby, or else Cold. Unset until the hosts have said."""
    why_cold: str | None = None
    """Why it started cold, in one line."""
    resumed_from: Origin | None = None
    """Where spmd's Checkpointer found the state: Snapshot, PeerSnapshot if some host needed a
    peer's copy, Island for another island's live state, Checkpoint, or Nothing. Unset if no
    Checkpointer has restored."""
    first_step: int | None = None
    """The step at which it resumed."""
    steps_lost: int | None = None
    """Steps that had been trained when the attempt before it ended, and that it must train again.
    The step that was under way is not counted."""
    note: str | None = None
    """Why a newer snapshot was not used."""


class Stop(Model):
    """The attempt is being stopped."""

    since: Time
    """When the stop began."""
    kill_at: Time
    """When processes that are still running are killed."""
    cause: Failure | None = None
    """The best explanation so far. Unset when nothing has failed, as in a suspension."""
    purpose: str | None = None
    """What the operator means to do next, if the stop is its own idea."""


class Stall(Model):
    """The attempt is making no progress."""

    since: Time
    """When that was noticed."""
    collecting: bool
    """Whether the hosts are still being asked for their stacks."""


class Resize(Model):
    """A change in the number of slices that the job runs on."""

    time: Time
    """When it happened."""
    before: int
    """The number of slices until then. For a first start, all that the job asks for."""
    after: int
    """The number of slices since."""
    reason: str
    """Why, in one word: Shrunk, Grew or StartedSmall."""
    message: str
    """Why, in one line."""


class SliceNote(Model):
    """What is remembered of one slice of a job with minSlices."""

    slice: int
    """Its number."""
    whole_since: Time | None = None
    """Since when all its hosts have been up and idle."""
    joined: Time | None = None
    """When it became a member, if it has not been lost since."""
    flaps: int = 0
    """How often in a row it was lost soon after joining. Each lengthens its wait to rejoin."""
    misfits: int = 0
    """How often in a row it had to give up what it held. Each doubles its rest."""
    rests_until: Time | None = None
    """No pod is made for it before then."""


class Recovery(Model):
    """What the next decision depends on."""

    highest_step: int | None = None
    """The highest step of any attempt."""
    advanced: bool = False
    """Whether this attempt has passed the highest step of those before."""
    restarts_in_a_row: int = 0
    """Restarts charged since the highest step was reached."""
    fruitless_attempts: int = 0
    """Failed attempts in a row that did not pass the highest step. They set the back-off."""
    step_reached: int | None = None
    """The step that was under way when the last attempt ended."""
    suspicious_attempts: int = 0
    """Attempts in a row that resumed from a snapshot and failed without getting much further."""
    distrusted_after: int | None = None
    """The attempt whose failure means that the next to restore must not use a snapshot."""
    short_of_memory: bool = False
    """Whether a host was ever killed or evicted for its memory. No standby is kept after that."""
    not_before: Time | None = None
    """The end of the back-off."""
    wave: int = Field(default=0, alias="round")
    """The wave of pods. It goes up whenever some are to be replaced, and each records its own."""
    replace_all: bool = False
    """Whether every pod must be of this wave."""
    replace_slices: list[int] = []
    """Slices whose pods must be of this wave."""
    move: str | None = None
    """Why this wave gave up nodes, if it began while the attempt was still waiting."""
    waiting_since: Time | None = None
    """When this attempt began to wait for its hosts."""
    has_run: bool = False
    """Whether any attempt has been ordered to run."""
    confirming: bool = False
    """Whether this attempt has been ordered to run, and not every pod is yet known to be up."""
    stall: Stall | None = None
    """Set while the attempt is making no progress."""
    straggler: str | None = None
    """The host whose input is slowing the others down."""
    avoided_pools: list[str] = []
    """Node pools that could not hold a whole slice. New slices prefer others."""
    avoided_nodes: list[str] = []
    """Nodes that kept failing. New pods prefer others."""
    names_per_service: int | None = None
    """How many hosts each of the job's Services names. Unset, one Service names them all."""
    stop: Stop | None = None
    """Set while the attempt is being stopped."""
    slice_notes: list[SliceNote] | None = None
    """With minSlices, what is remembered of each slice."""
    enough_since: Time | None = None
    """Since when this attempt has had enough slices to start, and has waited for more."""
    roster: int | None = None
    """It goes up whenever the islands that take part change."""
    seated: bool | None = None
    """Whether this island's attempt is among those that take part."""
    live: bool | None = None
    """Whether this island has held the training state in this attempt, or for the job, any ever."""
    cut_off_since: Time | None = None
    """Since when the other islands have been unable to reach this one, or to start without it."""


class TimeSpent(Model):
    """Where the wall time went, in seconds."""

    queued: float = 0
    """Waiting for quota or nodes, or suspended."""
    starting: float = 0
    """From placement until the step first advanced."""
    training: float = 0
    """Making steps that no attempt had made before."""
    stalled: float = 0
    """Running without progress."""
    restarting: float = 0
    """From a failure until the step advanced again."""
    redoing: float = 0
    """Making steps again that were lost with an attempt."""
    activity: Activity = Activity.QUEUED
    """What the job has been doing since `until`."""
    until: Time
    """The moment up to which these figures count."""


class Operator(Model):
    """How the operator was installed."""

    version: str
    """Its release."""
    image: str
    """Its image, from which each pod copies the supervisor."""
    pool_label: str
    """The node label by which it tells one slice's pool from another's."""


class Island(Model):
    """One island, which restarts by itself. Its fields mean what the job's do."""

    slice: int
    """Its slice."""
    phase: Phase = Phase.PENDING
    """As the job's phase."""
    reason: str = ""
    """Why it is in this phase, in one word."""
    message: str = ""
    """Why it is in this phase, in one line."""
    attempt: int = 0
    """Its current attempt, from 0."""
    restarts: int = 0
    """Its restarts after a failure of the script itself, or a stall."""
    step: int | None = None
    """Its latest step."""
    failures: list[Failure] = []
    """Its last few failures, without the exceptions and stacks, which the job's failures hold."""
    attempts: list[Attempt] = []
    """How its last few attempts started."""
    conditions: list[Condition] = []
    """What is amiss while it runs."""
    recovery: Recovery = Recovery()
    """The operator's notes for its next decision. Its fields may change between releases."""


class Status(Model):
    """What has become of the job."""

    phase: Phase = Phase.PENDING
    """Pending, Starting, Running, Restarting, Suspended, Succeeded or Failed."""
    reason: str = ""
    """Why the job is in this phase, in one word."""
    message: str = ""
    """Why the job is in this phase, in one line."""
    attempt: int = 0
    """The current attempt, from 0. With islands, the highest of theirs."""
    restarts: int = 0
    """All restarts after a failure of the script itself, or a stall."""
    size: int | None = None
    """How many slices the job runs on, or last ran on. Unset while it is queued or suspended."""
    members: list[int] | None = None
    """With minSlices or islands, which slices those are."""
    resizes: list[Resize] | None = None
    """The last few changes of size, oldest first."""
    islands: list[Island] | None = None
    """With islands, what has become of each."""
    step: int | None = None
    """The latest step, if the job reports steps."""
    step_seconds: float | None = None
    """How long a step has lately taken."""
    goodput: float | None = None
    """The share of the time since placement, from 0 to 1, that went to new steps."""
    failures: list[Failure] = []
    """The last few failures, oldest first."""
    attempts: list[Attempt] = []
    """How the last few attempts started, oldest first."""
    conditions: list[Condition] = []
    """For `kubectl wait` and other tools."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    start_time: Time | None = None
    """When the job was created, or last resumed or admitted."""
    completion_time: Time | None = None
    """When the job succeeded or failed."""
    time_spent: TimeSpent | None = None
    """Where the wall time went, in seconds."""
    operator: Operator | None = None
    """The operator that last wrote this status."""
    recovery: Recovery = Recovery()
    """The operator's notes for its next decision. Its fields may change between releases."""

    def condition(self, kind: str) -> Condition | None:
        """The condition of this type, if it holds."""
        return next((c for c in self.conditions if c.type == kind and c.status == "True"), None)

    def failure_just_before(self) -> Failure | None:
        """That of the attempt before this one, if it failed."""
        return next((one for one in self.failures if one.attempt == self.attempt - 1), None)

    def failures_so_far(self) -> list[Failure]:
        """With those for which hosts are still being stopped."""
        stops = (one.recovery.stop for one in (self, *(self.islands or ())))
        return [*self.failures, *(stop.cause for stop in stops if stop and stop.cause)]

    def of_slice(self, slice_id: int) -> "Status":
        """What governs the slice's hosts: its island's status, or else the job's."""
        if not self.islands or slice_id >= len(self.islands):
            return self
        fields = {name: value for name, value in self.islands[slice_id] if name != "slice"}
        return Status.model_construct(**fields, start_time=self.start_time)
