"""The manifest's JSON Schema, for editors. The rules that span fields are not in it."""

from typing import Any

from spmdjob.api.base import API_VERSION, KIND
from spmdjob.api.crd import root_schema


def editor_schema() -> dict[str, Any]:
    schema = _strict(root_schema())
    schema["properties"] |= {
        "apiVersion": {"const": API_VERSION},
        "kind": {"const": KIND},
        "metadata": {
            "type": "object",
            "anyOf": [{"required": [n]} for n in ("name", "generateName")],
        },
        "status": {"type": "object"},
    }
    schema["required"] = ["apiVersion", "kind", "metadata", "spec"]
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": KIND, **schema}


def _strict(node: dict[str, Any]) -> dict[str, Any]:
    """An unknown field is an error, and null means unset."""
    node = {key: value for key, value in node.items() if not key.startswith("x-kubernetes")}
    if "items" in node:
        node["items"] = _strict(node["items"])
    if "properties" in node:
        node["additionalProperties"] = False
        node["properties"] = {name: _strict(field) for name, field in node["properties"].items()}
        for name in node["properties"].keys() - node.get("required", ()):
            node["properties"][name]["type"] = [node["properties"][name]["type"], "null"]
    return node
