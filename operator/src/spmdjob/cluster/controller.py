"""One pass over one job: read, decide, store the status, act. In that order, always."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.api_server import Api
from spmdjob.cluster import metrics, records
from spmdjob.cluster.batches import Batches
from spmdjob.cluster.creator import Creator
from spmdjob.cluster.keys import job_secret
from spmdjob.cluster.kueue import Kueue
from spmdjob.cluster.pods import change_pods
from spmdjob.cluster.view import View
from spmdjob.gang import names, placement, queueing
from spmdjob.gang.actions import Actions
from spmdjob.gang.decide import decide, look_seconds, report_seconds
from spmdjob.gang.scheduling import Site
from spmdjob.gang.traffic import Traffic
from spmdjob.gang.world import Claim, Queue, World
from spmdjob.link import Links

_MIN_PAUSE_SECONDS = 0.01
# While pods come or go by the thousand, each wakes the job, and Kubernetes sets the pace anyway.
_UNHURRIED = 9
# From this many hosts, a pass takes long enough for other jobs to feel it.
_LARGE = 256


@dataclass(frozen=True)
class Context:
    api: Api
    view: View
    site: Site
    key: bytes
    placement_seconds: float
    # By job UID. It is all that one job's decisions know of another.
    claims: dict[str, Claim] = field(default_factory=dict)
    # The UIDs of the jobs that are not at rest.
    active: set[str] = field(default_factory=set)
    traffic: Traffic = field(default_factory=Traffic)


class Controller:
    """It lasts as long as one job, by UID, and holds nothing that cannot be found out again."""

    def __init__(self, context: Context, job: SPMDJob, wake: Callable[[], None]) -> None:
        self._context, self._api, self._wake = context, context.api, wake
        self.job = job
        self._uid = names.job_uid(job)
        secret = job_secret(context.key, self._uid)
        self._links = Links(secret, report_seconds(job.spec.shape.hosts), wake)
        self._batches = Batches(context.traffic, self._uid)
        self._creator = Creator(context.api, self._batches, context.site, secret)
        self._kueue = Kueue(context.api, context.view, context.site)
        # On the monotonic clock. A huge or noisy job must leave time for the others.
        self.not_before = 0.0

    def close(self) -> None:
        self._links.close()
        metrics.forget_hosts(self._uid)
        self._context.active.discard(self._uid)
        self._note(None)
        self._context.claims.pop(self._uid, None)

    async def reconcile(self) -> float:
        """Returns the seconds until the next look, which is never if the job is at rest."""
        if self.job.spec.shape.hosts >= _LARGE:
            await self._batches.give_way()
        queue = await self._kueue.observe(self.job)
        began = time.process_time()
        world = self._observe(queue)
        metrics.saw_hosts(self._uid, world.hosts)
        before, decision = self.job, decide(self.job, world)
        actions = replace(decision.actions, create=self._creator.due(decision.actions.create))
        self._make_way(time.process_time() - began, decision.status or before.status)
        # The right of way lasts from before a restart's first write until its order to run.
        phase = (decision.status or before.status or Status()).phase
        if phase is Phase.RESTARTING:
            self._note(phase)
        if self._creator.awaits_pods:  # Pods that we cannot see yet are using the quota.
            actions = replace(actions, queue=None, at_rest=False)
        if decision.status is not None:
            site = self._context.site
            self.job = await records.store_status(self._api, self.job, decision.status, site)
            metrics.count_change(before, self.job)
        elif actions.touch_pods or actions.queue:
            await records.confirm_unchanged(self._api, self.job)
        self._links.send(actions.order_for)
        self._note(phase)
        # As of before the write, so that a failure is logged with the attempt that it ended.
        announcing = (records.announce(self._api, before, event) for event in decision.events)
        await asyncio.gather(self._act(actions, world), *announcing)

        active = self._context.active
        if not actions.at_rest:
            active.add(self._uid)
            return look_seconds(self.job.status or Status(), world.shape.hosts, len(active))
        active.discard(self._uid)
        if actions.delete_job_at is not None and actions.delete_job_at <= world.now:
            await records.delete(self._api, self.job)
            return math.inf
        return (actions.delete_job_at or math.inf) - world.now

    def _note(self, phase: Phase | None) -> None:
        self._context.traffic.note(self._uid, phase, time.monotonic())

    def _make_way(self, deciding_seconds: float, status: Status | None) -> None:
        under_way = status and (status.phase is Phase.RUNNING or status.recovery.stop)
        pause = deciding_seconds * (1 if under_way else _UNHURRIED)
        self.not_before = time.monotonic() + max(_MIN_PAUSE_SECONDS, min(pause, 1))

    def _observe(self, queue: Queue | None) -> World:
        context, shape = self._context, self.job.spec.shape
        pods = ((pod, wire.PORT) for pod in context.view.pods(self.job))
        hosts = self._links.hosts(pods, context.view.node)
        self._creator.saw(hosts, self.job)
        world = World(
            time.time(),
            shape,
            hosts,
            self._creator.refusal,
            placement_seconds=context.placement_seconds,
            claims=context.claims.values(),
            queue=queue,
        )
        context.claims.pop(self._uid, None)
        if claim := placement.claim(self.job, world):
            context.claims[self._uid] = claim
        return world

    async def _act(self, actions: Actions, world: World) -> None:
        await change_pods(self._api, self._batches, self.job, self._context.site, actions)
        if actions.queue is not None:
            await self._kueue.take(self.job, actions.queue)
        if actions.create:
            granted = queueing.granted(world.queue)
            await self._creator.create(self.job, actions.create, actions.pools, granted)
            self._wake()
