"""Reads a job's `template`, which the API server cannot look inside."""

from typing import Any

from pydantic import ValidationError

from spmdjob.api import inherited
from spmdjob.api.base import Json
from spmdjob.api.spec import EnvVar, Spec

MAIN = "main"
GRACE = "terminationGracePeriodSeconds"
# A stop may last this long. A stored job that asks for more is given this.
MAX_GRACE_SECONDS = 24 * 60 * 60


class TemplateError(ValueError):
    pass


def main_container(template: Json) -> Json:
    pod = part(template, "spec", dict, "template")
    containers = entries(pod, "containers", "name", "template.spec")
    return next((container for container in containers if container["name"] == MAIN), {})


def declared_env(spec: Spec) -> list[EnvVar]:
    """The user's variables in order: the spec's, then those of the template's main container."""
    declared = {entry.name: entry for entry in spec.env}
    for entry in entries(main_container(spec.template or {}), "env", "name", MAIN):
        try:
            declared[entry["name"]] = EnvVar.model_validate(entry, by_name=False)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise TemplateError(f"the template's variable {entry['name']}: {problem}") from None
    metadata = part(spec.template or {}, "metadata", dict, "template")
    return [inherited.translated(entry, metadata) for entry in declared.values()]


def part(parent: Json, key: str, kind: type, path: str) -> Any:
    value = parent.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise TemplateError(f"{path}.{key} must be {'a list' if kind is list else 'a mapping'}")
    return value


def entries(parent: Json, key: str, identity: str, path: str) -> list[Json]:
    found: list[Json] = part(parent, key, list, path)
    for entry in found:
        if not isinstance(entry, dict) or not isinstance(entry.get(identity), str | int):
            raise TemplateError(f"each entry of {path}.{key} needs a {identity}")
    return found
