"""`spmdjob logs`."""

from dataclasses import dataclass, replace

from spmdjob.access.folding import LogLine
from spmdjob.access.lines import Wanted
from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Failure, Status, format_time
from spmdjob.cli import console
from spmdjob.cli.choosing import choose_hosts
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import LinePrinter, connect, first_hosts
from spmdjob.cli.views.words import indented, line
from spmdjob.decide.failures.cause import blamed, describe
from spmdjob.errors import Invalid


@dataclass(frozen=True)
class Choice:
    hosts: list[str] | None
    slices: list[str] | None
    culprit: bool
    attempt: int | None
    tail: int | None
    max_hosts: int


def show_logs(
    where: Where, name: str, choice: Choice, *, follow: bool, fold: bool, as_json: bool
) -> None:
    if choice.culprit and (choice.hosts or choice.slices):
        raise Invalid("--culprit chooses the host; drop --host and --slice")
    with connect(where, name) as client:
        job = client.get(name)
        status, failure = job.status or Status(), None
        if choice.culprit:
            failure, host = _culprit(job, status, choice.attempt)
            choice = replace(choice, hosts=[host], attempt=failure.attempt)
            console.say(line(describe(failure, job.name), "bold yellow"))
        hosts = choose_hosts(job, choice.hosts, choice.slices)
        last = max(status.of_slice(number).attempt for number in {host.slice for host in hosts})
        if not follow and (choice.attempt or 0) > last:
            those = " on those islands" * (last < status.attempt)
            raise Invalid(f"{job.name} has no attempt {choice.attempt}{those}; its last is {last}")
        shown = first_hosts(job, hosts, choice.max_hosts)
        wanted = Wanted(hosts, choice.attempt, choice.tail, fold, choice.max_hosts)
        entries = client.lines(job, wanted, follow=follow)
        printed = False
        with LinePrinter(job, shown, console.out) as printer:
            for entry in entries:
                printed = True
                if as_json:
                    console.show_json(_as_json(job, entry), one_line=True)
                else:
                    printer.print([entry])
    if not printed and choice.tail != 0:
        why = "" if job.machines else "; a pod's log goes with it"
        console.remark(f"no such output{why}. {job.name} is {status.phase}")
        if failure and failure.message:
            console.say(line("The job's status has kept this:") + indented(failure.message))


def _as_json(job: SPMDJob, entry: LogLine) -> Json:
    names = [host.name(job.name) for host in entry.hosts]
    fields = {"hosts": names, "time": format_time(entry.time), "text": entry.text}
    return fields | {"unfinished": entry.unfinished}


def _culprit(job: SPMDJob, status: Status, attempt: int | None) -> tuple[Failure, str]:
    failures = [
        failure for failure in status.failures_so_far() if attempt in (None, failure.attempt)
    ]
    if not failures:
        which = "" if attempt is None else f" of attempt {attempt}"
        raise Invalid(f"{job.name} has no failure{which} on record, and so no culprit")
    if (host := blamed(failures[-1])) is None:
        raise Invalid(f"no one host is to blame: {describe(failures[-1], job.name)}")
    return failures[-1], host.name(job.name)
