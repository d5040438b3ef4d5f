"""`spmdjob exec` and `spmdjob stacks`: hosts that say the same, together."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from spmd.wording import count
from spmdjob.access.results import TIMED_OUT, CommandResult
from spmdjob.api.base import Json
from spmdjob.api.shape import HostId
from spmdjob.cli import exits
from spmdjob.cli.views.words import host_list, indented, line
from spmdjob.decide.failures.stacks import ANOTHER_THREAD, Group

Results = list[tuple[list[HostId], CommandResult]]


def group_results(results: Mapping[HostId, CommandResult]) -> Results:
    """The largest group first, so that the odd hosts are the last thing on the screen."""
    groups: dict[CommandResult, list[HostId]] = {}
    for host, result in sorted(results.items()):
        groups.setdefault(result, []).append(host)
    return sorted(((hosts, result) for result, hosts in groups.items()), key=lambda g: -len(g[0]))


def results_text(job_name: str, groups: Results) -> Text:
    text = Text()
    for hosts, result in groups:
        notes = [f"exit code {result.exit_code}" if result.exit_code else "", result.problem]
        heading = ": ".join(filter(None, [_who(job_name, hosts), *notes]))
        text += line(f"== {heading}", "bold" if result.exit_code == 0 else "bold red")
        text += indented(result.stdout, 0) + indented(result.stderr, 0)
    return text


def results_json(job_name: str, groups: Results) -> list[Json]:
    return [
        {
            "hosts": [host.name(job_name) for host in hosts],
            "exitCode": result.exit_code,
            "stdout": result.stdout,
            "stderr": result.stderr,
            "problem": result.problem,
        }
        for hosts, result in groups
    ]


def results_exit_code(groups: Results) -> int:
    results = [result for _, result in groups]
    if any(result.exit_code for result in results):
        return exits.WORKLOAD_FAILED
    if any(result.problem == TIMED_OUT for result in results):
        return exits.TIMED_OUT
    unreached = any(result.exit_code is None for result in results)
    return exits.INFRASTRUCTURE if unreached else exits.SUCCEEDED


def stacks_text(job_name: str, groups: Sequence[Group], *, all_threads: bool) -> Text:
    sections = []
    for group in groups:
        threads = [*group.main_threads, *(group.other_threads if all_threads else ())]
        each = "each " if len(group.hosts) > 1 else "it "
        heading = line(f"== {_who(job_name, group.hosts)}: {each}{group.where}", "bold")
        sections.append(heading + indented(ANOTHER_THREAD.join(threads), 0))
    return Text("\n").join(sections)


def stacks_json(job_name: str, groups: Sequence[Group]) -> list[Json]:
    return [
        {
            "hosts": [host.name(job_name) for host in group.hosts],
            "where": group.where,
            "mainThreads": group.main_threads,
            "otherThreads": group.other_threads,
        }
        for group in groups
    ]


def _who(job_name: str, hosts: Sequence[HostId]) -> str:
    several = f" ({count(len(hosts), 'host')})" if len(hosts) > 1 else ""
    return host_list(job_name, hosts) + several
