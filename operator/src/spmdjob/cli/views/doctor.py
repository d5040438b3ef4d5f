"""What `spmdjob doctor` prints."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from spmd.wording import count
from spmdjob.checkup.finding import Finding, Result
from spmdjob.cli.views.words import indented, line

_STYLES = {Result.OK: "green", Result.NOTE: "cyan", Result.GAP: "bold red", Result.UNCHECKED: "dim"}
_COLUMN = 10


def finding_lines(finding: Finding) -> Text:
    result = finding.result.ljust(_COLUMN), _STYLES[finding.result]
    head = Text.assemble(result, (finding.check.ljust(_COLUMN), "bold"))
    return head + line(finding.message) + indented(finding.fix, 2 * _COLUMN)


def conclusion(findings: Sequence[Finding]) -> Text:
    results = Counter(finding.result for finding in findings)
    gaps, unchecked = results[Result.GAP], results[Result.UNCHECKED]
    words = f"Found {count(gaps, 'gap') if gaps else 'no gaps'}"
    words += f"; {count(unchecked, 'check')} could not be made" * bool(unchecked)
    return line(f"\n{words}.", "bold red" if gaps else "bold green")
