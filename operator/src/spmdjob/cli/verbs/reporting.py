"""How `run` and `wait` end: the verdict, the JSON and the summary."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from spmdjob.api.job import SPMDJob
from spmdjob.cli import console, exits
from spmdjob.cli.views.narration import Verdict, verdict_lines
from spmdjob.cli.views.summary import error_summary, job_summary
from spmdjob.cli.views.words import line
from spmdjob.errors import Invalid, SPMDJobError


@dataclass(frozen=True)
class Report:
    as_json: bool
    summary: Path | None

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """A summary that was asked for and cannot be written is told of now, not after the job.

        GitHub's page is never a reason to stop: a container may inherit the name without the file.
        """
        if self.summary and (problem := self._append("")):
            raise Invalid(problem)
        try:
            yield
        except SPMDJobError as error:
            self._append(error_summary(str(error), exits.for_error(error)))
            raise

    def give(self, job: SPMDJob, verdict: Verdict) -> int:
        """Returns the exit code."""
        console.say(verdict_lines(job, verdict))
        if self.as_json:
            with console.even_if_unread():
                console.show_json(job.to_json())
        if problem := self._append(job_summary(job, verdict)):
            console.remark(problem)
        return verdict.code

    def give_detached(self, job: SPMDJob, command_to_follow: str) -> int:
        next_step = f"`{command_to_follow}` follows it"
        code = self.give(job, Verdict(exits.SUCCEEDED, "was submitted", next_step))
        if not self.as_json:
            console.show(line(job.name))
        return code

    def _append(self, markdown: str) -> str | None:
        if path := self.summary or os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with Path(path).open("a", encoding="utf-8", errors="replace") as file:
                    file.write(markdown)
            except OSError as error:
                return f"cannot write the summary to {path}: {error.strerror}"
        return None
