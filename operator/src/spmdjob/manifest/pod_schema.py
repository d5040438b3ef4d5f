"""A pod template's fields and their types, as `make generate` wrote them to pod_schema.json."""

import functools
import json
import pathlib
from typing import Any

from spmdjob.manifest.advice import Path

# An object's name, such as "Container"; `[T]`, a list; `{"*": T}`, a mapping with any keys; or one
# of "text", "integer", "boolean", "quantity", "port" (a number or a name) and "any".
Type = str | list["Type"] | dict[str, "Type"]

TEMPLATE, VARIABLE = "PodTemplateSpec", "EnvVar"


@functools.cache
def _schema() -> Any:
    return json.loads(pathlib.Path(__file__).with_suffix(".json").read_bytes())


def release() -> str:
    """Of Kubernetes."""
    return str(_schema()["release"])


def fields(kind: Type) -> dict[str, Type]:
    """Empty for all but an object."""
    return dict(_schema()["objects"].get(kind, {})) if isinstance(kind, str) else {}


def type_at(path: Path) -> Type:
    """Of a place in a job. It is "any" outside the parts that go into the pod as they are."""
    kind: Type = "any"
    if path[:2] == ("spec", "template"):
        kind = TEMPLATE
    elif path[:2] == ("spec", "env"):
        kind = [VARIABLE]
    for step in path[2:]:
        if isinstance(kind, list):
            kind = kind[0]
        elif isinstance(kind, dict):
            kind = kind["*"]
        else:
            kind = fields(kind).get(str(step), "any")
    return kind
