"""`spmdjob run`, on a cluster."""

import shlex
import threading

from spmdjob.api.job import SPMDJob
from spmdjob.cli import console
from spmdjob.cli.flags import Submission, Where
from spmdjob.cli.verbs.connecting import connect_to_cluster
from spmdjob.cli.verbs.reporting import Report
from spmdjob.cli.verbs.wait import Attached, treat_sigterm_as_ctrl_c
from spmdjob.client import Client, SPMDJobError
from spmdjob.manifest.loading import load_job
from spmdjob.ssh.naming import site

_SLOW_SECONDS = 2


def run_on_cluster(
    where: Where,
    submission: Submission,
    timeout: float | None,
    report: Report,
    *,
    detach: bool,
    logs: bool,
) -> int:
    # First, so that a wrong file is told of with or without a cluster.
    wanted = load_job(submission.file, submission.overrides, remark=console.remark)
    treat_sigterm_as_ctrl_c()
    with connect_to_cluster(where) as client:
        job = client.submit(wanted, code=submission.code, replace=submission.replace)
        site.forget(job.name)  # The name now means this job.
        if detach:
            return report.give_detached(job, _command("wait", job, where))
        attached = Attached(client, job, report)
        try:
            verdict = attached.until_the_end(timeout, logs=logs, tail=None)
        except (KeyboardInterrupt, TimeoutError) as error:
            verdict = attached.cut_short(error, _free_the_slice(client, attached, where))
        except SPMDJobError as error:
            raise type(error)(
                f"{error}\n{job.name} may still be running: {_command('wait', job, where)}"
            ) from None
        return report.give(attached.job, verdict)


def _free_the_slice(client: Client, attached: Attached, where: Where) -> str:
    job = attached.job
    # Not sooner than it must: standard error may be what is blocked.
    slow = threading.Timer(_SLOW_SECONDS, console.remark, ["suspending it; Ctrl-C gives up"])
    slow.daemon = True
    slow.start()
    try:
        attached.job = client.suspend(job, wait=False)
    except (KeyboardInterrupt, SPMDJobError) as error:
        why = f" ({error})" if str(error) else ""
        return f"it could not be suspended{why}, so run `{_command('suspend', job, where)}`"
    finally:
        slow.cancel()
    return f"it is suspended, which frees its slice; `{_command('resume', job, where)}` goes on"


def _command(verb: str, job: SPMDJob, where: Where) -> str:
    given = {
        "-n": job.metadata.namespace,
        "--context": where.context,
        "--kubeconfig": where.kubeconfig,
    }
    flags = (word for flag, value in given.items() if value for word in (flag, str(value)))
    return shlex.join(["spmdjob", verb, job.name, *flags])
