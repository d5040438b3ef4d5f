"""`spmdjob render`."""

import json
import sys

import yaml

from spmdjob.api.job import SPMDJob
from spmdjob.cli import console
from spmdjob.manifest.loading import load_job
from spmdjob.pods.manifests import all_objects
from spmdjob.pods.scheduling import Site


def load_for_show(file: str, overrides: dict[str, str]) -> SPMDJob:
    """The same each time, even with `generateName`."""
    return load_job(file, overrides, suffix="xxxxx", remark=console.remark)


def render_objects(job: SPMDJob, operator_image: str) -> None:
    objects = all_objects(job, Site(operator_image), "set-by-the-operator")
    # Through JSON, so that a value that appears twice is written twice, and not as an alias.
    plain = (json.loads(json.dumps(manifest)) for manifest in objects)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    yaml.dump_all(plain, sys.stdout, dumper, sort_keys=False, explicit_start=True, width=2**20)
