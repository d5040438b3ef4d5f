"""Real torch_xla processes on loopback, as the hosts of a TPU that the bridge stands in for."""

import contextlib
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from tests.pytorch.bridge import support
from tests.runtime import launcher

PYTHON = launcher.ROOT / ".venv-torch" / "bin" / "python"


def obstacle_to_torch():
    """Why this machine cannot run PyTorch/XLA at all, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "torch_xla exists only for x86-64 Linux"
    return None if PYTHON.exists() else "there is no .venv-torch; run `make env-torch`"


def obstacle():
    """Why this machine cannot run PyTorch/XLA on several hosts, or None."""
    no_compiler = None if shutil.which("g++") else "the test plugin needs g++"
    return obstacle_to_torch() or no_compiler


@contextlib.contextmanager
def started(arguments, accelerator, *, slices=1, variables=launcher.spmdjob_variables, copies=1):
    """Run `python *arguments` on each host. `copies` makes that many TPUs, which are not joined."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "topology.json")
        hosts = len(support.describe(path, accelerator, slices)["process_of_host"])
        ports = [launcher.free_port() for _ in range(copies)]
        bridge = {
            "PJRT_DEVICE": "TPU",
            "TPU_LIBRARY_PATH": str(support.build()),
            "BRIDGE_PYTHON": sys.executable,
            "BRIDGE_SIDECAR": str(support.SIDECAR),
            "BRIDGE_TOPOLOGY": str(path),
            "OMP_NUM_THREADS": "1",
        }

        def of_host(index, count, port):
            copy, host = divmod(index, hosts)
            own = {"BRIDGE_HOST": str(host), "BRIDGE_COORDINATOR": f"127.0.0.1:{ports[copy]}"}
            return bridge | own | variables(index, count, port)

        with launcher.started(
            arguments, hosts * copies, variables=of_host, python=PYTHON
        ) as running:
            yield running


def run(arguments, accelerator, **options):
    """Each host's results, once all have succeeded."""
    with started(arguments, accelerator, **options) as hosts:
        launcher.wait_for_success(hosts)
        return [host.results for host in hosts]
