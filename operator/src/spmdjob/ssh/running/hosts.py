"""A job's instances on its machines: what is known of them, and starting and ending them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Status
from spmdjob.control.connection import Connection
from spmdjob.control.links import Links
from spmdjob.decide.pace import report_seconds
from spmdjob.decide.world import Host, Instance, Refusal, Terms, World
from spmdjob.ssh import plan
from spmdjob.ssh.reaching.fleet import Remote
from spmdjob.ssh.reaching.tunnel import HostError
from spmdjob.ssh.running import instances, relay
from spmdjob.ssh.running.copies import Copies
from spmdjob.ssh.running.witnesses import Witnesses

_TERMS = Terms("supervisor", "ssh does not reach {hosts} ({error}), and keeps trying")
_RETRY_SECONDS = 2


class Hosts:
    def __init__(self, copies: Copies, on_change: Callable[[], None]) -> None:
        record, self._copies, self._on_change = copies.record, copies, on_change
        self._shape, self._grace = record.job.spec.shape, plan.grace_seconds(record.job.spec)
        self._remotes = copies.remotes
        self.links = Links(record.secret, report_seconds(self._shape.hosts), on_change, self._dial)
        self._witnesses = Witnesses(copies)
        self._starting: set[HostId] = set()
        self._refused: dict[HostId, str] = {}
        self._ending: set[str] = set()
        # Those that were to go while their machines did not answer. They are ended on their return.
        self._written_off: set[str] = set()

    def close(self) -> None:
        self.links.close()
        self._witnesses.close()

    def instances(self, job: SPMDJob) -> dict[HostId, Instance]:
        found = ((i, self._instance(i, job.status or Status())) for i in self._remotes)
        return {i: instance for i, instance in found if instance is not None}

    def look(self, job: SPMDJob) -> dict[HostId, Host]:
        present = self.instances(job)
        for i, instance in present.items():
            if instance.uid in self._written_off:
                self.end(instance, delete=not job.has_ended)
                present[i] = replace(instance, deleted=instance.deleted or not job.has_ended)
        nodes = {i: self._witnesses.node_of(self._remotes[i]) for i in present}
        linked = self.links.hosts((instance, nodes[i]) for i, instance in present.items())
        return {i: self._as_ssh_sees(host) for i, host in linked.items()}

    def observe(self, job: SPMDJob) -> World:
        hosts = self.look(job)
        problems = {i: why for i in self._remotes if (why := self._problem(i, i in hosts))}
        refusal = None
        if problems:
            more = f" (and {len(problems) - 1} more)" * (len(problems) > 1)
            slices = frozenset(i.slice for i in problems)
            refusal = Refusal(problems[min(problems)] + more, slices=slices)
        awaited = self._starting - hosts.keys()
        # Every host must confirm a stop, so none is left to bring word of a reboot after that.
        return World(
            time.time(),
            self._shape,
            _TERMS,
            hosts,
            awaited,
            refusal=refusal,
            evidence_seconds=0,
            fixed_nodes=True,
        )

    def start(self, host: HostId, status: Status) -> None:
        # An elastic job would only give back the rest of a slice that cannot be whole.
        together = self._shape.slice_host_ids(host.slice) if self._shape.elastic else [host]
        if host not in self._starting and not any(map(self._obstacle, together)):
            self._starting.add(host)
            self._copies.in_background(self._start(host, status))

    def end(self, instance: Instance, *, delete: bool) -> None:
        remote, uid = self._remotes[instance.id], instance.uid
        if not self._can_ask(remote):
            self._written_off.add(uid)
            self._on_change()
        elif not (instance.deleted if delete else instance.expired) and uid not in self._ending:
            self._ending.add(uid)
            self._copies.in_background(self._end(remote, uid, delete))

    async def _start(self, host: HostId, status: Status) -> None:
        instance = {
            "uid": secrets.token_hex(8),
            "attempt": status.attempt,
            "wave": status.recovery.wave,
            "created": time.time(),
        }
        try:
            await self._request(self._remotes[host], "start", instance=instance)
            self._refused.pop(host, None)
        except HostError as error:
            self._refused[host] = f"{self._remotes[host].name}: {error}"
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._starting.discard(host)
            self._on_change()

    async def _end(self, remote: Remote, uid: str, delete: bool) -> None:
        with contextlib.suppress(HostError):  # The next pass asks again.
            await self._request(remote, "end", instance=uid, delete=delete)
        self._ending.remove(uid)

    async def _request(self, remote: Remote, op: str, **arguments: object) -> None:
        if self._copies.claim is not None:
            await remote.ask(op, uid=self._copies.uid, claim=self._copies.claim, **arguments)

    async def _dial(self, instance: Instance, factory: Callable[[], Connection]) -> Connection:
        return await relay.dial(self._remotes[instance.id], instance.uid, factory)

    def _instance(self, host: HostId, status: Status) -> Instance | None:
        remote, own = self._remotes[host], status.of_slice(host.slice)
        if remote.sight is None or self._copies.is_a_stranger(remote):
            instance = instances.never_heard(host, remote.name, own.recovery.wave, self._grace)
        elif remote.sight.get("uid") != self._copies.uid:
            instance = instances.wiped(host, remote.name)
        elif "instance" in remote.sight:
            stated = remote.sight["instance"]
            instance = instances.read_instance(host, remote.name, stated, self._grace)
            # One that gave up waiting counts only for as long as its last report does.
            report = instances.last_report(stated) if stated.get("gave_up") else None
            if instance.finished and report and report.attempt != own.attempt:
                return None
        else:
            return None
        if not self._can_ask(remote) and (instance.uid in self._written_off or instance.deleted):
            return None
        return None if instance.deleted and instance.finished else instance

    def _can_ask(self, remote: Remote) -> bool:
        return remote.connected and (remote.sight or {}).get("uid") == self._copies.uid

    def _as_ssh_sees(self, host: Host) -> Host:
        remote = self._remotes[host.instance.id]
        if host.instance.finished:
            stated = (remote.sight or {}).get("instance", {})
            return replace(host, report=instances.last_report(stated) or host.report)
        if remote.connected:
            return host
        why = remote.trouble.what if remote.trouble else "no answer"
        since = min(host.silent_since or remote.silent_since, remote.silent_since)
        return replace(
            host, connected=False, silent_since=since, link_error=f"{remote.name}: {why}"
        )

    def _problem(self, host: HostId, has_instance: bool) -> str | None:
        if not has_instance:
            return self._obstacle(host) or self._refused.get(host)
        return self._obstacle(host) if self._remotes[host].connected else None

    def _obstacle(self, host: HostId) -> str | None:
        """Why nothing can be started there."""
        remote = self._remotes[host]
        if not remote.connected:
            return f"waiting for {remote.name}: {remote.trouble or 'no answer'}"
        if not self._can_ask(remote):
            return f"{remote.name} no longer has the job's files; run it again with --replace"
        if remote.sight and remote.sight["full"]:
            return f"the disk of {remote.name} is full; free some space in its home folder"
        return None
