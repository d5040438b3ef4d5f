"""`spmdjob wait`, and the part of `run` that is the same."""

import signal
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spmdjob.access.lines import Wanted
from spmdjob.api.job import SPMDJob
from spmdjob.api.limits import MAX_HOSTS_FOLLOWED
from spmdjob.api.shape import HostId
from spmdjob.api.status import Phase, Status
from spmdjob.cli import console, exits
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import LinePrinter, connect, first_hosts
from spmdjob.cli.verbs.reporting import Report
from spmdjob.cli.views import narration
from spmdjob.cli.views.narration import Verdict
from spmdjob.cli.views.status import NO_OPERATOR
from spmdjob.errors import NotFound

if TYPE_CHECKING:
    from spmdjob.cli.verbs.connecting import Client

_OPERATOR_SECONDS = 10
# macOS takes no more.
_LONGEST_ALARM_SECONDS = 10**8

DELETED = Verdict(exits.INTERRUPTED, "was deleted before it had ended")


def wait_for(
    where: Where, name: str, timeout: float | None, report: Report, *, logs: bool, tail: int
) -> int:
    treat_sigterm_as_ctrl_c()
    with connect(where, name) as client:
        attached = Attached(client, client.get(name), report)
        try:
            verdict = attached.until_the_end(timeout, logs=logs, tail=tail)
        except (KeyboardInterrupt, TimeoutError) as error:
            verdict = attached.cut_short(error, "the job is left as it is")
        return report.give(attached.job, verdict)


def treat_sigterm_as_ctrl_c() -> None:
    """A pipeline is cancelled with either. A hang-up only ends the command, and the job goes on."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _time_out(*_: object) -> None:
    raise TimeoutError


class Attached:
    def __init__(self, client: "Client", job: SPMDJob, report: Report) -> None:
        self._client, self.job, self._began = client, job, time.monotonic()
        self._lines_to = console.err if report.as_json else console.out

    def until_the_end(self, timeout: float | None, *, logs: bool, tail: int | None) -> Verdict:
        """Raises TimeoutError."""
        console.say(narration.opening(self.job))
        hosts = list(self.job.spec.shape.host_ids()) if logs else []
        shown = first_hosts(self.job, hosts, MAX_HOSTS_FOLLOWED)
        doubt = threading.Timer(_OPERATOR_SECONDS, self._doubt_the_operator)
        doubt.daemon = True
        doubt.start()
        try:
            # An alarm, because it also ends a write to a reader that has stopped reading.
            signal.signal(signal.SIGALRM, _time_out)
            signal.setitimer(signal.ITIMER_REAL, min(timeout or 0, _LONGEST_ALARM_SECONDS))
            self._follow(Wanted(hosts, tail=tail, most=MAX_HOSTS_FOLLOWED), shown)
        except NotFound:
            return DELETED
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return self._ending()

    def _follow(self, wanted: Wanted, shown: Sequence[HostId]) -> None:
        told = Status()
        with LinePrinter(self.job, shown, self._lines_to) as printer:
            for news in self._client.attach(self.job, wanted):
                if isinstance(news, list):
                    with console.even_if_unread():
                        printer.print(news)
                    continue
                self.job, status = news, news.status or Status()
                console.say(narration.change_lines(news, told, status))
                told = status

    def cut_short(self, error: BaseException, then: str) -> Verdict:
        if self.job.has_ended:
            return self._ending()
        status = self.job.status or Status()
        was = f". It was {status.phase}: {status.message or NO_OPERATOR}"
        detail = then + was * (status.phase is not Phase.SUSPENDED or not self.job.machines)
        timed_out = isinstance(error, TimeoutError)
        return narration.cut_short(time.monotonic() - self._began, detail, timed_out=timed_out)

    def _ending(self) -> Verdict:
        status = self.job.status or Status()
        age = (status.completion_time or 0) - (self.job.metadata.creation_timestamp or 0)
        return narration.ending(status, age)

    def _doubt_the_operator(self) -> None:
        if self.job.status is None:
            console.remark(NO_OPERATOR)
