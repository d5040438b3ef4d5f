"""One pass over one job: read, decide, store the status, act. In that order, always."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.cluster import records
from spmdjob.cluster.api import Api
from spmdjob.cluster.creator import Creator
from spmdjob.cluster.keys import job_secret
from spmdjob.cluster.kueue import Kueue
from spmdjob.cluster.pods import change_pods
from spmdjob.cluster.view import View
from spmdjob.gang import names, placement, queueing
from spmdjob.gang.actions import Actions
from spmdjob.gang.decide import decide, report_seconds
from spmdjob.gang.scheduling import Site
from spmdjob.gang.world import Claim, World
from spmdjob.link import Links


@dataclass(frozen=True)
class Context:
    api: Api
    view: View
    site: Site
    key: bytes
    placement_seconds: float
    # By job UID. It is all that one job's decisions know of another.
    claims: dict[str, Claim] = field(default_factory=dict)


class Controller:
    """It lasts as long as one job, by UID, and holds nothing that cannot be found out again."""

    def __init__(self, context: Context, job: SPMDJob, wake: Callable[[], None]) -> None:
        self._context, self._api, self._wake = context, context.api, wake
        self.job = job
        self._uid = names.job_uid(job)
        self._look_seconds = report_seconds(job.spec.shape.hosts)
        secret = job_secret(context.key, self._uid)
        self._links = Links(secret, self._look_seconds, wake)
        self._creator = Creator(context.api, context.site, secret)
        self._kueue = Kueue(context.api, context.view, context.site)

    def close(self) -> None:
        self._links.close()
        self._context.claims.pop(self._uid, None)

    async def reconcile(self) -> float:
        """Returns the seconds until the next look, which is never if the job is at rest."""
        world = await self._observe()
        decision = decide(self.job, world)
        actions = replace(decision.actions, create=self._creator.due(decision.actions.create))
        if self._creator.awaits_pods:  # Pods that we cannot see yet are using the quota.
            actions = replace(actions, queue=None, at_rest=False)
        if decision.status is not None:
            self.job = await records.store_status(self._api, self.job, decision.status)
        elif actions.touch_pods or actions.queue:
            await records.confirm_unchanged(self._api, self.job)
        self._links.send(actions.order, actions.slice_orders)
        announcing = (records.announce(self._api, self.job, event) for event in decision.events)
        await asyncio.gather(self._act(actions, world), *announcing)

        if not actions.at_rest:
            return self._look_seconds
        if actions.delete_job_at is not None and actions.delete_job_at <= world.now:
            await records.delete(self._api, self.job)
            return math.inf
        return (actions.delete_job_at or math.inf) - world.now

    async def _observe(self) -> World:
        context, shape = self._context, self.job.spec.shape
        queue = await self._kueue.observe(self.job)
        hosts = self._links.hosts((pod, wire.PORT) for pod in context.view.pods(self.job))
        hosts = {i: replace(host, node=context.view.node(host.pod)) for i, host in hosts.items()}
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
        await change_pods(self._api, self.job, self._context.site, actions)
        if actions.queue is not None:
            await self._kueue.take(self.job, actions.queue)
        if actions.create:
            granted = queueing.granted(world.queue)
            await self._creator.create(self.job, actions.create, actions.pools, granted)
            self._wake()
