"""Finding the other processes, from variables and a metadata server of the test's own."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from spmd.peers.rendezvous import Rendezvous, find_rendezvous


def variables(text):
    return dict(entry.split("=") for entry in text.split())


SPMDJOB = "SPMD_COORDINATOR=j-0-0:9 SPMD_NUM_PROCESSES=4 SPMD_PROCESS_ID=3"
SSH = "JAX_COORDINATOR_ADDRESS=a:9 JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1"
TPU = "TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=1"
SLICES = "MEGASCALE_NUM_SLICES=3 MEGASCALE_SLICE_ID=2 MEGASCALE_COORDINATOR_ADDRESS=z:8080"
SLURM = "SLURM_JOB_ID=5 SLURM_STEP_NODELIST=gpu[007-009,012],cpu1 SLURM_NTASKS=8 SLURM_PROCID=3"
TWO_HERE = "SLURM_STEP_TASKS_PER_NODE=1(x2),2(x3) SLURM_NODEID=2 SLURM_LOCALID=1"
MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=2"


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ("", None),
        ("SPMD_NUM_PROCESSES=1", None),
        (f"{SPMDJOB} {SSH} {TPU} {SLURM}", ("j-0-0:9", 4, 3)),
        (SSH, ("a:9", 2, 1)),
        (TPU, ("a:8482", 2, 1)),
        (f"{TPU} {SLICES}", ("z:8482", 6, 5)),
        (f"{TPU} TPU_PROCESS_ADDRESSES=p:8471,q:8471 JAX_COORDINATOR_PORT=7", ("p:7", 2, 1)),
        (f"{TPU} TPU_PROCESS_BOUNDS=1,1,1", None),
        ("TPU_WORKER_HOSTNAMES=localhost", None),
        (SLURM, ("gpu007:61445", 8, 3)),
        (f"{SLURM} SLURM_STEP_NODELIST=r[1-2]n[03-04] SLURM_STEP_ID=1", ("r1n03:61506", 8, 3)),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_JOB_ID=5 SLURM_NTASKS=8 SLURM_PROCID=0", None),
        (f"{SLURM} {TWO_HERE}", ("gpu007:61445", 8, 3, (1,))),
        (f"{SLURM} {TWO_HERE} CUDA_VISIBLE_DEVICES=4,5,6,7", ("gpu007:61445", 8, 3, (2, 3))),
        (f"{SLURM} {TWO_HERE} CUDA_VISIBLE_DEVICES=5", ("gpu007:61445", 8, 3)),
        (f"{MPI} JAX_COORDINATOR_ADDRESS=a:9", ("a:9", 4, 2)),
    ],
)
def test_each_launcher_s_variables_give_the_rendezvous(environ, expected):
    assert find_rendezvous(variables(environ), on_tpu=False) == (expected and Rendezvous(*expected))


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (MPI, "JAX_COORDINATOR_ADDRESS is not set; set it to the host:port of process 0"),
        (f"{SSH} JAX_COORDINATOR_ADDRESS=a", "JAX_COORDINATOR_ADDRESS is 'a'"),
        (f"{SSH} JAX_PROCESS_ID=2", "process 2 of 2; the launcher must number processes from 0"),
        (f"{SPMDJOB} SPMD_PROCESS_ID=x", "SPMD_PROCESS_ID is 'x'; set it to a whole number"),
        ("TPU_WORKER_HOSTNAMES=a,b", "TPU_WORKER_ID is not set"),
        (f"{TPU} MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=0", "MEGASCALE_COORDINATOR_ADDRESS is"),
    ],
)
def test_half_of_a_launcher_s_variables_are_refused_and_never_run_alone(environ, message):
    with pytest.raises(ValueError, match=message):
        find_rendezvous(variables(environ), on_tpu=False)


@pytest.fixture
def tpu_vm():
    """The attributes that the server gives, the names asked for, and the variables to reach it."""
    attributes, asked = {"agent-worker-number": "1", "tpu-env": "ZONE: 'x'\n"}, []

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path.removeprefix("/computeMetadata/v1/instance/attributes/"))
            known = asked[-1] in attributes and self.headers["Metadata-Flavor"] == "Google"
            self.send_response(200 if known else 404)
            self.end_headers()
            self.wfile.write(attributes.get(asked[-1], "").encode())

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield attributes, asked, {"GCE_METADATA_IP": f"127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.mark.parametrize(
    ("endpoints", "more", "expected"),
    [
        ("w0:1:10.0.0.5,w1:2:10.0.0.6", "", ("10.0.0.5:8482", 2, 1)),
        ("w0,w1", SLICES.replace("=", ": '").replace(" MEGA", "'\nMEGA") + "'\n", ("z:8482", 6, 5)),
        ("w0", "", None),
    ],
)
def test_a_tpu_vm_finds_its_peers_in_its_metadata(endpoints, more, expected, tpu_vm):
    attributes, _, environ = tpu_vm
    attributes["worker-network-endpoints"] = endpoints
    attributes["tpu-env"] += more
    assert find_rendezvous(environ, on_tpu=True) == (expected and Rendezvous(*expected))


@pytest.mark.parametrize(
    ("environ", "on_tpu"), [("", False), ("TPU_SKIP_MDS_QUERY=1", True), (TPU, True), (SSH, True)]
)
def test_metadata_is_asked_only_on_a_tpu_that_nothing_else_describes(environ, on_tpu, tpu_vm):
    _, asked, server = tpu_vm
    find_rendezvous(variables(environ) | server, on_tpu=on_tpu)
    assert asked == []


def test_missing_metadata_is_an_error_with_the_variables_to_set(tpu_vm):
    with pytest.raises(RuntimeError, match=r"worker-network-endpoints.*set TPU_WORKER_HOSTNAMES"):
        find_rendezvous(tpu_vm[2], on_tpu=True)
