"""Checks every machine, and only then puts a new job on them. Starting it is the loop's work."""

import asyncio
import contextlib
import os
import secrets
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from spmd.wording import count
from spmdjob.access import refusals
from spmdjob.api.base import Json
from spmdjob.api.job import MACHINES_ANNOTATION, SPMDJob
from spmdjob.api.status import Status
from spmdjob.api.template import declared_env
from spmdjob.errors import AlreadyExists, ClusterError
from spmdjob.ssh import finding, plan, removing
from spmdjob.ssh.naming import site
from spmdjob.ssh.naming.site import Site
from spmdjob.ssh.reaching import release
from spmdjob.ssh.reaching.fleet import Fleet, Remote, by_host, on_each
from spmdjob.ssh.record import Addresses, Record, Stamp
from spmdjob.ssh.running.copies import Copies
from spmdjob.ssh.running.steward import Steward
from spmdjob.ssh.starting import checks
from spmdjob.ssh.starting.network import Trial
from spmdjob.ssh.starting.shipment import Shipment

_UNDO_SECONDS = 5


class Submission:
    def __init__(
        self,
        fleet: Fleet,
        job: SPMDJob,
        code: Path | None,
        ports: str,
        remark: Callable[[str], None],
    ) -> None:
        """Raises Invalid for all that can be known without the hosts."""
        plan.check_fit(job, fleet.site.machines)
        self._fleet, self._job, self._remark = fleet, job, remark
        self._ports = plan.read_ports(ports, job.spec.shape)
        self._users, self._code = plan.users_variables(job, os.environ), Shipment(code)
        self._device = plan.device_kind(job.spec.shape, self._users)
        if advice := plan.checkpoint_advice(job):
            remark(advice)
        self._common = {
            "release": release.digest(),
            "has_code": code is not None,
            "leads_the_path": "/" in fleet.site.python,
        }

    async def carry_out(self, *, replace: bool) -> Copies:
        await self._fleet.attend(self._job.name, patiently=True)
        name, known = self._job.name, site.recall(self._job.name)
        if records := await finding.records_on(self._fleet.connected, name):
            if not replace:
                raise _already_exists(records[-1])
            await self._make_way(Copies(self._fleet, records[-1]), known)
        elif known and not set(known.names) & set(self._fleet.site.names):
            machines = ",".join(known.names)
            self._remark(
                f"the {name} on {machines} is left alone; to reach it, add --ssh {machines}"
            )
        surveys, problems = await self._survey(occupied=False)
        free = {remote: one["addresses"] for remote, one in surveys.items() if not one["busy"]}
        trial = Trial(self._job.spec.shape, self._ports, self._fleet.remotes, free)
        addresses = await trial.run(self._remark)
        self._refuse(problems + trial.problems)
        record = self._new_record(addresses)
        await self._install(record)
        return Copies(self._fleet, record, claimed=True)

    async def _make_way(self, old: Copies, known: Site | None) -> None:
        """The old job's code stays if it had these machines, so that little must be sent."""
        name, machines = self._job.name, ",".join(old.record.machines)
        is_here = bool(old.sights) and old.has_the_right_machines
        if is_here and not old.alive:
            return
        # A job that could not start is no reason to lose the one that runs.
        self._refuse((await self._survey(occupied=True))[1])
        if is_here:
            self._remark(f"stopping the old {name}")
            await Steward(old, self._remark).stop_for_good()
            return
        if known is None or known.names != old.record.machines:
            raise AlreadyExists(
                f"the old {name} has other machines; first run `spmdjob delete {name} --ssh "
                f"{machines}`"
            )
        self._remark(f"deleting the old {name} from {machines}")
        async with contextlib.aclosing(Fleet(known)) as others:
            steward = Steward(await finding.find(others, name), self._remark)
            if problem := await removing.remove(steward, self._remark):
                self._remark(problem)

    async def _survey(
        self, *, occupied: bool
    ) -> tuple[dict[Remote, Json], list[tuple[Remote, str]]]:
        program, device = checks.program_to_find(self._job.spec.command), self._device
        launch, troubles = self._common | {"env": self._users}, self._fleet.troubles()
        surveys, errors = await on_each(
            self._fleet.connected,
            lambda remote: remote.ask("survey", program=program, launch=launch, device=device),
        )
        twins = checks.twins(surveys)
        problems = [*troubles.items(), *errors.items(), *twins.items()]
        for remote, survey in surveys.items():
            found = [*checks.lacks(survey, program, device, self._code.size)]
            found += () if occupied or remote in twins else checks.occupants(survey, device)
            problems += ((remote, problem) for problem in found)
        return surveys, problems

    def _refuse(self, problems: list[tuple[Remote, str]]) -> None:
        if problems:
            failing, hosts = len(dict(problems)), count(len(self._fleet.remotes), "host")
            which = f", because of {failing} of its {hosts}" * (len(self._fleet.remotes) > 1)
            raise ClusterError(f"{self._job.name} was not started{which}:{by_host(problems)}")

    def _new_record(self, addresses: Addresses) -> Record:
        names, metadata = self._fleet.site.names, self._job.metadata
        stored = {
            "uid": str(uuid.uuid4()),
            "namespace": None,
            "creation_timestamp": time.time(),
            "generation": 1,
            "annotations": (metadata.annotations or {}) | {MACHINES_ANNOTATION: ",".join(names)},
        }
        return Record(
            stamp=Stamp(1, secrets.token_hex(8), 0),
            job=self._job.model_copy(update={"metadata": metadata.model_copy(update=stored)}),
            secret=secrets.token_hex(32),
            machines=names,
            addresses=addresses,
            ports=self._ports,
        )

    async def _install(self, record: Record) -> None:
        launches, listing = plan.launches(record, self._users, self._common), self._code.listing
        stored = record.to_json()

        async def install(remote: Remote) -> list[str]:
            if remote.sight:
                await remote.ask("remove", uid=remote.sight["uid"], keep_code=True)
            sizes, data = self._code.packed(await remote.ask("lacking", listing=listing))
            arguments = {"launch": launches[remote.index], "record": stored, "listing": listing}
            return list((await remote.call("install", data, sizes=sizes, **arguments))[0])

        try:
            set_aside, errors = await on_each(self._fleet.remotes, install)
            self._refuse(list(errors.items()))
        except BaseException:
            # The caller will never hear of this job, so it must not stay.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UNDO_SECONDS):
                    await on_each(
                        self._fleet.connected,
                        lambda remote: remote.ask("remove", uid=record.job.uid, keep_code=False),
                    )
            raise
        if moved := [(remote, path) for remote, paths in set_aside.items() for path in paths]:
            self._remark(
                "the code replaces files that had changed, which are now:" + by_host(moved)
            )


async def check_free(copies: Copies) -> None:
    """Before a suspended job goes on, since its machines may have been given to another."""
    job, fleet = copies.record.job, copies.fleet
    stated = {entry.name: entry.value or "" for entry in declared_env(job.spec)}
    device, launch = plan.device_kind(job.spec.shape, stated), {"env": {}, "leads_the_path": False}
    surveys, errors = await on_each(
        () if copies.alive else copies.sights,
        lambda remote: remote.ask("survey", program=None, launch=launch, device=device),
    )
    taken = [(r, why) for r, survey in surveys.items() for why in checks.occupants(survey, device)]
    absent = {} if job.spec.shape.elastic else fleet.troubles()
    if problems := [*absent.items(), *errors.items(), *taken]:
        raise ClusterError(
            f"{job.name} stays suspended, because of these hosts:{by_host(problems)}"
        )


def _already_exists(old: Record) -> AlreadyExists:
    name, phase = old.job.name, (old.job.status or Status()).phase
    verb = refusals.verb_to_go_on(phase)
    return AlreadyExists(
        f"there is already a job {name} on {', '.join(old.machines)} ({phase}).\n"
        f"  To go on with it:   spmdjob {verb} {name}\n"
        "  To start afresh:    add --replace, which deletes it"
    )
