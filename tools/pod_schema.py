"""A pod template's fields and their types, from the `kubernetes` package's models.

The loader reads this file because importing the models takes a second. Its form is described in
`spmdjob.manifest.pod_schema`.
"""

import json
import re
from typing import Any

import kubernetes
from kubernetes.client import models

_SCALARS = {"str": "text", "datetime": "text", "int": "integer", "bool": "boolean", "object": "any"}
# The models call a quantity a string, but the API server takes a number too. When a new release of
# the package adds a quantity, add it here.
_QUANTITIES = {"divisor", "limits", "overhead", "requests", "sizeLimit"}


def pod_schema_file() -> str:
    objects: dict[str, dict[str, Any]] = {}
    _describe("V1PodTemplateSpec", objects)
    release = f"1.{kubernetes.__version__.partition('.')[0]}"
    # An object to a line, so that a new release makes a short diff.
    lines = ",\n".join(f'"{name}": {json.dumps(objects[name])}' for name in sorted(objects))
    return f'{{"release": "{release}", "objects": {{\n{lines}\n}}}}\n'


def _describe(declared: str, objects: dict[str, dict[str, Any]], text: str = "text") -> Any:
    """The type as the file has it. The objects that it leads to are added to `objects`."""
    if found := re.fullmatch(r"List\[(.*)\]", declared):
        return [_describe(found[1], objects, text)]
    if found := re.fullmatch(r"Dict\[str, (.*)\]", declared):
        return {"*": _describe(found[1], objects, text)}
    if declared in _SCALARS:
        return text if declared == "str" else _SCALARS[declared]
    model, name = getattr(models, declared), declared.replace("V1", "")
    if name not in objects:
        fields = objects[name] = {}
        for attribute, key in model.attribute_map.items():
            inner = model.openapi_types[attribute]
            if inner == "object" and key == "port":
                fields[key] = "port"
            else:
                fields[key] = _describe(
                    inner, objects, "quantity" if key in _QUANTITIES else "text"
                )
    return name
