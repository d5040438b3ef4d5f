"""Lays a user's pod template over the generated pod.

The API server cannot look inside a template, so what is wrong with one is found here, or by the
server when the first pod is created.
"""

from typing import Any

from spmdjob.api.base import GROUP, Json
from spmdjob.api.template import MAIN, TemplateError, entries, main_container, part
from spmdjob.pods.names import QUEUE_LABEL

# Entries of these lists merge when this field is equal. Other lists are joined.
_MERGE_KEYS = {"containers": "name", "initContainers": "name"}
# Entries of these lists replace one another when this field is equal.
_REPLACE_KEYS = {
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "env": "name",
}
_NOT_FOR_THE_POD = {
    "hostname": "each host's name comes from its index",
    "subdomain": "hosts find each other through the job's Service",
}
_NOT_FOR_MAIN = {"image": "spec.image", "command": "spec.command", "args": "spec.command"}


def check_template(template: Json) -> None:
    """Refuse what would keep the operator from running the pod."""
    _only(template, {"metadata", "spec"}, "template")
    metadata = part(template, "metadata", dict, "template")
    # Templates copied from `kubectl get` have a null creationTimestamp.
    _only(metadata, {"labels", "annotations", "creationTimestamp"}, "template.metadata")
    for kind in ("labels", "annotations"):
        for key in part(metadata, kind, dict, "template.metadata"):
            if str(key).startswith(f"{GROUP}/"):
                raise TemplateError(f"template.metadata.{kind} cannot set {key}; remove it")
    if QUEUE_LABEL in part(metadata, "labels", dict, "template.metadata"):
        raise TemplateError(
            f"Kueue would queue each pod alone; move {QUEUE_LABEL} to the job's labels"
        )

    pod = part(template, "spec", dict, "template")
    for name, why in _NOT_FOR_THE_POD.items():
        if name in pod:
            raise TemplateError(f"template.spec.{name} cannot be set: {why}; remove it")
    if pod.get("restartPolicy") not in (None, "Never"):
        raise TemplateError("template.spec.restartPolicy must be Never; use spec.restart")
    for container in entries(pod, "containers", "name", "template.spec"):
        if container["name"] != MAIN and not container.get("image"):
            raise TemplateError(
                f"the template's container {container['name']} has no image; "
                f"to change the training container, name it {MAIN}"
            )
    for name, instead in _NOT_FOR_MAIN.items():
        if name in main_container(template):
            raise TemplateError(f"the template cannot set {name} on {MAIN}; use {instead}")


def overlay(base: Json, over: Json, path: str = "template") -> Json:
    """Neither argument is changed. A null is taken as not given."""
    merged = dict(base)
    for key, value in over.items():
        if value is None:
            continue
        if isinstance(base.get(key), dict):
            merged[key] = overlay(base[key], part(over, key, dict, path), f"{path}.{key}")
        elif isinstance(base.get(key), list):
            merged[key] = _overlay_list(base[key], over, key, path)
        else:
            merged[key] = value
    return merged


def _overlay_list(base: list[Any], parent: Json, key: str, path: str) -> list[Any]:
    identity = _MERGE_KEYS.get(key) or _REPLACE_KEYS.get(key)
    if identity is None:
        return [*base, *part(parent, key, list, path)]
    merged = {entry[identity]: entry for entry in base}
    for entry in entries(parent, key, identity, path):
        name = entry[identity]
        below = merged.get(name, {}) if key in _MERGE_KEYS else {}
        merged[name] = overlay(below, entry, f"{path}.{key}[{name}]")
    return list(merged.values())


def _only(mapping: Json, allowed: set[str], path: str) -> None:
    if unknown := sorted(map(str, mapping.keys() - allowed)):
        known = " and ".join(sorted(allowed - {"creationTimestamp"}))
        raise TemplateError(f"{path} cannot have {unknown[0]}; it takes only {known}")
