"""`spmdjob run --ssh` and `--tpu-vm`."""

import signal
import threading

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.cli import console
from spmdjob.cli.flags import Submission
from spmdjob.cli.verbs.connecting import connect_over_ssh
from spmdjob.cli.verbs.reporting import Report
from spmdjob.cli.verbs.wait import DELETED, Attached, treat_sigterm_as_ctrl_c
from spmdjob.decide.stages.stopping import PATIENCE_SECONDS
from spmdjob.manifest.loading import load_job
from spmdjob.ssh.client import SshClient
from spmdjob.ssh.plan import grace_seconds
from spmdjob.ssh.reaching.dialling import Dialling

_SLACK_SECONDS = 10


def run_over_ssh(
    dialling: Dialling,
    submission: Submission,
    ports: str,
    timeout: float | None,
    report: Report,
    *,
    detach: bool,
    logs: bool,
) -> int:
    wanted = load_job(submission.file, submission.overrides, remark=console.remark)
    treat_sigterm_as_ctrl_c()
    with connect_over_ssh(dialling) as client:
        job = client.submit(wanted, submission.code, ports, replace=submission.replace)
        if detach:
            return report.give_detached(client.start(), f"spmdjob wait {job.name}")
        attached, stopper = Attached(client, job, report), _Stopper(client, job, timeout)
        try:
            verdict = attached.until_the_end(None, logs=logs, tail=None)
        except (KeyboardInterrupt, TimeoutError):
            verdict = None
        if verdict is None or not (attached.job.has_ended or verdict is DELETED):
            verdict = attached.cut_short(stopper.cause, _what_next(attached.job))
        return report.give(attached.job, verdict)


def _what_next(job: SPMDJob) -> str:
    if (job.status or Status()).phase is Phase.SUSPENDED:
        return f"it is suspended, which frees its machines; `spmdjob resume {job.name}` goes on"
    return f"it may still be running, so run `spmdjob suspend {job.name}`"


class _Stopper:
    """There is no operator to finish a stop, so the command stays, and shows the last lines."""

    def __init__(self, client: SshClient, job: SPMDJob, timeout: float | None) -> None:
        self._client, self._presses = client, 0
        self._longest = grace_seconds(job.spec) + PATIENCE_SECONDS
        self.cause: BaseException = KeyboardInterrupt()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._press)
        if timeout is not None:
            timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), self._time_out)
            timer.daemon = True
            timer.start()

    def _time_out(self) -> None:
        if not self._presses:
            self.cause = TimeoutError()
            self._press()

    def _press(self, *_: object) -> None:
        self._presses += 1
        if self._presses > 2:
            raise KeyboardInterrupt
        self._client.interrupt()
        may_save = self._presses == 1 and self._client.any_answers
        # The alarm raises TimeoutError in the main thread, whatever that is waiting for.
        signal.setitimer(signal.ITIMER_REAL, _SLACK_SECONDS + self._longest * may_save)
        if may_save:
            words = "stopping, with time for the hosts to save; Ctrl-C again ends them now"
            threading.Thread(target=console.remark, args=[words], daemon=True).start()
