"""`spmdjob render`."""

import json
import sys

import yaml

from spmdjob.cli.manifest import load_job
from spmdjob.gang.manifests import all_objects
from spmdjob.gang.scheduling import Site


def render_objects(file: str, operator_image: str) -> None:
    objects = all_objects(load_job(file), Site(operator_image), "set-by-the-operator")
    # Through JSON, so that a value that appears twice is written twice, and not as an alias.
    plain = (json.loads(json.dumps(manifest)) for manifest in objects)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    yaml.dump_all(plain, sys.stdout, dumper, sort_keys=False, explicit_start=True, width=2**20)
