"""`spmdjob plan`. It loads NumPy, so nothing imports it until the verb runs."""

import re
from pathlib import Path

from spmdjob.api.job import SPMDJob
from spmdjob.cli.console import out, show_json, write
from spmdjob.cli.views.plan import plan_view
from spmdjob.cli.views.plan_json import plan_json
from spmdjob.cli.views.plan_svg import plan_svg
from spmdjob.errors import Invalid
from spmdjob.planning.plan import plan_job
from spmdjob.planning.staging import Asked


def show_plan(
    job: SPMDJob,
    *,
    batch_size: int | None,
    batch_axes: tuple[str, ...] | None,
    svg: Path | None,
    as_json: bool,
    pipeline: Asked | None = None,
) -> None:
    plan = plan_job(job, batch_size, batch_axes, pipeline)
    if svg is not None:
        try:
            svg.write_text(plan_svg(plan), encoding="utf-8")
        except OSError as error:
            raise Invalid(f"cannot write {svg}: {error.strerror}; choose another path") from error
    if as_json:
        show_json(plan_json(plan))
        return
    with out.capture() as capture:
        out.print(plan_view(plan, out.width, ascii_only=out.options.ascii_only), soft_wrap=False)
    write(re.sub(" +\n", "\n", capture.get()), out)  # Tables pad their lines.
