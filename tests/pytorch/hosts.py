"""Real torch_xla processes on loopback, as the hosts of a TPU that the bridge stands in for."""

import contextlib
import platform
import shutil
import sys

from spmd.bridge.setting import VARIABLE, Setting
from spmd.layout.tpus import named_slice
from tests.runtime import launcher

PYTHON = launcher.ROOT / ".venv-torch" / "bin" / "python"


def obstacle_to_torch():
    """Why this machine cannot run PyTorch/XLA at all, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "torch_xla exists only for x86-64 Linux"
    return None if PYTHON.exists() else "there is no .venv-torch; run `make env-torch`"


def obstacle():
    """Why this machine cannot run PyTorch/XLA on several hosts, or None."""
    no_compiler = None if shutil.which("g++") else "the bridge needs g++"
    return obstacle_to_torch() or no_compiler


@contextlib.contextmanager
def started(arguments, accelerator, *, slices=1, variables=launcher.spmdjob_variables, copies=1):
    """Run `python *arguments` on each host. `copies` makes that many TPUs, which are not joined."""
    tpu, ports = named_slice(accelerator), [launcher.free_port() for _ in range(copies)]
    hosts = tpu.hosts * slices

    def of_host(index, count, port):
        copy, host = divmod(index, hosts)
        place = {"process": host, "address": f"127.0.0.1:{ports[copy]}"}
        setting = Setting(accelerator, None, slices, tpu.hosts, tpu.devices_per_host, **place)
        bridge = {VARIABLE: setting.encode(), "PJRT_DEVICE": "CPU", "OMP_NUM_THREADS": "1"}
        return bridge | variables(index, count, port)

    with launcher.started(arguments, hosts * copies, variables=of_host, python=PYTHON) as running:
        yield running


def run(arguments, accelerator, **options):
    """Each host's results, once all have succeeded."""
    with started(arguments, accelerator, **options) as hosts:
        launcher.wait_for_success(hosts)
        return [host.results for host in hosts]
