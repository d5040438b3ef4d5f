"""`--set key=value`. No I/O.

A key is a dotted path, under `spec` unless it starts with `metadata`. An entry of a list goes by
its index, as in `command[1]`, or by its name, as in `env.LR` and `mesh.data`.
"""

import re
from typing import Any

from spmdjob.api.base import Json
from spmdjob.api.crd import field_schema
from spmdjob.errors import Invalid
from spmdjob.manifest import pod_schema
from spmdjob.manifest.advice import Path
from spmdjob.manifest.documents import read_documents

_LONGEST_KEY = 500
_NAME = r"(?:[^.\[\]\\]|\\.)+"
_KEY = re.compile(rf"{_NAME}(?:\.{_NAME}|\[\d+\])*")
_STEP = re.compile(rf"({_NAME})|\[(\d+)\]")
# What `env.LR=1` and `mesh.data=2` set in the entry.
_MAIN_FIELDS = {"env": "value", "mesh": "size"}
_NAMED_LISTS = {*_MAIN_FIELDS, "containers", "initContainers", "volumes", "volumeMounts"}
_ALWAYS_TEXT = {"labels", "annotations", "nodeSelector"}


def override(manifest: Json, key: str, value: Any) -> tuple[Json, Path]:
    """A changed copy, and the place of the change. Text stays text where the field takes text.
    Elsewhere it is read as YAML."""
    if len(key) > _LONGEST_KEY or not _KEY.fullmatch(key):
        raise Invalid(f"cannot set {key[:60]!r}: write a path, such as image, env.LR or command[1]")
    steps: list[int | str] = [
        re.sub(r"\\(.)", r"\1", name) if name else int(index) for name, index in _STEP.findall(key)
    ]
    if steps[0] not in ("spec", "metadata"):
        steps.insert(0, "spec")
    if len(steps) > 2 and isinstance(steps[-1], str) and steps[-2] in _MAIN_FIELDS:
        steps.append(_MAIN_FIELDS[str(steps[-2])])
    return _set(manifest, (), steps, key, value)


def _set(node: Any, path: Path, steps: list[int | str], key: str, value: Any) -> tuple[Any, Path]:
    """Copies on the way down, since an anchor may have put one object in two places."""
    if not steps:
        return _typed(path, key, value), path
    step, *rest = steps
    if node is None:
        node = [] if isinstance(step, int) or path[-1] in _NAMED_LISTS else {}
    if isinstance(node, dict) and isinstance(step, str):
        changed, place = _set(node.get(step), (*path, step), rest, key, value)
        return {**node, step: changed}, place
    if not isinstance(node, list):
        raise Invalid(f"cannot set {key}: {path[-1]} has no {step} in it")
    names = [entry.get("name") if isinstance(entry, dict) else None for entry in node]
    if isinstance(step, int):
        if step > len(node):
            raise Invalid(f"cannot set {key}: {path[-1]} has only {len(node)} entries")
        index, entry = step, node[step] if step < len(node) else None
    elif step in names:
        index, entry = names.index(step), node[names.index(step)]
    elif path[-1] in _NAMED_LISTS - {"mesh"}:  # Where an axis goes in the order matters.
        index, entry = len(node), {"name": step}
    else:
        known = ", ".join(map(str, filter(None, names))) or "none; use an index, such as [0]"
        raise Invalid(f"cannot set {key}: {path[-1]} has no entry named {step}; it has {known}")
    changed, place = _set(entry, (*path, index), rest, key, value)
    return [*node[:index], changed, *node[index + 1 :]], place


def _typed(path: Path, key: str, value: Any) -> Any:
    takes_text = (
        field_schema(path).get("type") == "string"
        or (path[0] == "metadata" and len(path) > 1 and path[-1] not in _ALWAYS_TEXT)
        or _ALWAYS_TEXT.intersection(path[:-1])
        or pod_schema.type_at(path) == "text"
    )
    if takes_text and type(value) in (int, float):
        return str(value)
    if takes_text or not isinstance(value, str):
        return value
    documents = read_documents(value.encode(errors="replace"), f"the value of {key}")
    return documents[0].data if documents else None
