"""From `kubectl apply` to the first step of plain JAX on two real kubelets, against a Job."""

import json
import statistics
import time

from benchmarks.scale.table import row
from spmdjob.api.base import Json
from tests.cluster.client import Namespace
from tests.jobs import env, eventually, manifest
from tests.testcluster import images

RUNS = 5
_TRAINER = """
import os, time
started = time.time()
import jax
from jax.experimental import multihost_utils
name, host = os.environ["NAME"], int(os.environ["JOB_COMPLETION_INDEX"])
address = os.environ["JAX_COORDINATOR_ADDRESS"]
jax.distributed.initialize(address, 2, host, cluster_detection_method="deactivate")
multihost_utils.process_allgather(0)
with open(f"{name}.{host}", "a") as file: print(started, time.time(), file=file)
time.sleep(3600)
"""
_COMMAND = ["python", "-c", _TRAINER]


def measure(namespace: Namespace) -> None:
    seconds = {_spmdjob: [], _indexed_job: []}
    for run in range(RUNS):
        for number, (objects, taken) in enumerate(seconds.items()):
            name = f"job{run}{number}"
            taken.append(_first_step(namespace, name, objects(namespace, name)))
    ours, theirs = ([*map(statistics.median, zip(*runs, strict=True))] for runs in seconds.values())
    row("`kubectl apply` to the first step", ours[1], "s", theirs[1], "an Indexed Job", "1.3")
    row("The same, to the script's first line", ours[0], "s", theirs[0], "an Indexed Job")


def _first_step(namespace: Namespace, name: str, objects: list[Json]) -> list[float]:
    """Seconds until both scripts have begun, and until both have made a step."""
    document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    notes = [namespace.folder / f"{name}.{host}" for host in range(2)]
    began = time.time()
    namespace.kubectl("apply", "--filename=-", input=document)
    eventually(lambda: all(note.exists() and note.read_text() for note in notes))
    times = zip(*(map(float, note.read_text().split()) for note in notes), strict=True)
    namespace.kubectl("delete", "--filename=-", input=document)
    eventually(lambda: not namespace.items("pods"))
    return [max(pair) - began for pair in times]


def _template(namespace: Namespace) -> Json:
    """Each pod takes the chips of a node, so that the two are on different kubelets."""
    return namespace.template(
        {"resources": {"limits": {"google.com/tpu": "4"}}},
        tolerations=[{"key": "google.com/tpu", "operator": "Exists"}],
        terminationGracePeriodSeconds=1,
    )


def _spmdjob(namespace: Namespace, name: str) -> list[Json]:
    program = {"image": images.STOCK_JAX, "command": _COMMAND, "env": env(NAME=name)}
    return [manifest(name, hosts=2, template=_template(namespace), **program)]


def _indexed_job(namespace: Namespace, name: str) -> list[Json]:
    pod = _template(namespace)["spec"] | {"subdomain": name, "restartPolicy": "Never"}
    variables = env(
        NAME=name,
        JAX_COORDINATOR_ADDRESS=f"{name}-0.{name}:8600",
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
    )
    pod["containers"][0] |= {"image": images.STOCK_JAX, "command": _COMMAND, "env": variables}
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    selector = {"batch.kubernetes.io/job-name": name}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    named = {"metadata": {"name": name}}
    return [
        {"apiVersion": "v1", "kind": "Service", **named, "spec": service},
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            **named,
            "spec": job | {"template": {"spec": pod}},
        },
    ]
