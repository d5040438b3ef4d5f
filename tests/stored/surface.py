"""The names that users' programs are written against, one to a line.

A later release may add lines and must keep every one. A line holds all that a caller relies on: an
argument's position and default, a field's type.
"""

import importlib
import inspect
import re
import subprocess

import yaml

from tests.testcluster.layout import ROOT


def python_names(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value, path = getattr(module, name), f"{package}.{name}"
        yield path
        if inspect.isclass(value):
            yield from _members(path, value)
        elif inspect.isfunction(value):
            yield from _arguments(path, value)


def _members(path, kind):
    if not issubclass(kind, Exception):
        yield from _arguments(path, kind)
    for name, member in inspect.getmembers(kind):
        is_public = name in ("__enter__", "__iter__", "__len__") or not name.startswith("_")
        if is_public and not hasattr(Exception, name):
            yield f"{path}.{name}"
            if inspect.isfunction(member):
                yield from _arguments(f"{path}.{name}", member)


def _arguments(path, function):
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{path}({parameter.name}{default})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({parameter.name}) at {position}"


def _flags():
    import typer

    from spmdjob.cli.main import app

    root = typer.main.get_command(app)
    for verb, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            for name in (*parameter.opts, *parameter.secondary_opts):
                yield " ".join(filter(None, ("spmdjob", verb, name)))


def _fields(path, schema):
    default = f" = {schema['default']}" if "default" in schema else ""
    yield f"{path}: {schema.get('type', 'any')}{default}"
    yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
    if "items" in schema:
        yield from _fields(f"{path}[]", schema["items"])
    for name, field in schema.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", field)


def _job_fields():
    from spmdjob.api.crd import custom_resource_definition

    for version in custom_resource_definition()["spec"]["versions"]:
        yield from _fields(version["name"], version["schema"]["openAPIV3Schema"])


def _pod_names():
    """Of a job of several TPU slices, which has the most."""
    job = """
        apiVersion: spmdjob.dev/v1alpha1
        kind: SPMDJob
        metadata: {name: job}
        spec: {accelerator: tpu7x-16, slices: 2, image: i, command: [c], checkpointDir: /c}
    """
    text = subprocess.check_output(["spmdjob", "render", "-"], input=job, text=True)
    pod = next(document for document in yaml.safe_load_all(text) if document["kind"] == "Pod")
    yield from (f"pod label {name}" for name in pod["metadata"]["labels"])
    yield from (f"pod variable {entry['name']}" for entry in pod["spec"]["containers"][0]["env"])


def names():
    """All but those of `spmd.torch`, which has an environment of its own."""
    chart = yaml.safe_load((ROOT / "charts/spmdjob/values.schema.json").read_text())
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    yield from python_names("spmd.jax")
    yield from _flags()
    yield from _job_fields()
    yield from _pod_names()
    yield from _fields("chart", chart)
    yield from (f"make {target}" for target in targets)


def lost(sample, present):
    return sorted(set(sample.read_text().splitlines()) - set(present))
