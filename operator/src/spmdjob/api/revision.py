"""Tells one version of a job's spec from another."""

import hashlib
import json

from spmdjob.api.spec import SUSPENDED_FIELDS, Spec


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def revision(spec: Spec) -> str:
    """Of what may change under a job's hosts. Defaults are left out, so that a release which adds a
    field does not change it, and so does not replace the hosts of running jobs."""
    stated = spec.model_dump(mode="json", exclude_defaults=True)
    return digest({name: stated[name] for name in SUSPENDED_FIELDS if name in stated})
