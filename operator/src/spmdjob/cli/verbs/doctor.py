"""`spmdjob doctor`."""

import dataclasses
import signal

from spmdjob.api.job import SPMDJob
from spmdjob.checkup.finding import Finding, Result
from spmdjob.cli import console, exits
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect_to_cluster
from spmdjob.cli.verbs.wait import treat_sigterm_as_ctrl_c
from spmdjob.cli.views.doctor import conclusion, finding_lines


def examine(where: Where, job: SPMDJob | None, probe_seconds: float | None, as_json: bool) -> int:
    findings: list[Finding] = []

    def tell(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            with console.even_if_unread():
                console.show(finding_lines(finding))

    treat_sigterm_as_ctrl_c()
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)  # To remove the test job.
    with connect_to_cluster(where) as client:
        client.examine(job, probe_seconds, tell)
    with console.even_if_unread():
        if as_json:
            console.show_json([dataclasses.asdict(finding) for finding in findings])
        else:
            console.show(conclusion(findings))
    has_gaps = any(finding.result is Result.GAP for finding in findings)
    return exits.INFRASTRUCTURE if has_gaps else exits.SUCCEEDED
