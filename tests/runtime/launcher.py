"""Real JAX processes on loopback, started as a launcher would start them."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_LAUNCHERS = ("SPMD_", "JAX_", "SLURM_", "OMPI_", "TPU_", "MEGASCALE_", "XLA_", "PJRT_")
# A bound on hangs, not a measure of speed.
_PATIENCE_SECONDS = 500
# A host binds its port seconds later. Until then, neither the kernel nor we may give it to another.
_PORTS = iter(random.sample(range(20000, 32000), 12000))


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port on 127.0.0.1 from 20000 to 31999")


def clean_environment(devices=1):
    """This process's environment, without any launcher's marks."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS)},
        "TPU_SKIP_MDS_QUERY": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
    }


def spmdjob_variables(process, count, port):
    return {
        "SPMD_COORDINATOR": f"127.0.0.1:{port}",
        "SPMD_NUM_PROCESSES": str(count),
        "SPMD_PROCESS_ID": str(process),
    }


@dataclass
class Host:
    process: subprocess.Popen
    log: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def results(self):
        """All that the process has passed to `report`."""
        lines = [line.partition("RESULT ")[2] for line in self.output.split("\n")[:-1]]
        return {name: value for line in lines if line for name, value in json.loads(line).items()}


def report(**results):
    """In one write, since Gloo's threads write between the pieces of a `print`."""
    print(f"RESULT {json.dumps(results)}\n", end="", flush=True)


@contextlib.contextmanager
def started(
    arguments,
    count,
    devices=1,
    *,
    variables=spmdjob_variables,
    environment=None,
    python=sys.executable,
):
    """Run `python *arguments` as `count` hosts. None of them outlives the block."""
    port, hosts = free_port(), []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index in range(count):
                log = Path(folder, f"{index}.log")
                env = clean_environment(devices) | variables(index, count, port)
                with log.open("w") as output:
                    process = subprocess.Popen(
                        [python, *map(str, arguments)],
                        cwd=ROOT,
                        env=env | (environment or {}),
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        process_group=0,
                    )
                hosts.append(Host(process, log))
            yield hosts
        finally:
            for host in hosts:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(host.process.pid, signal.SIGKILL)  # With its children.
                host.process.wait()


def wait_until(condition, hosts):
    """Fails, with every host's output, as soon as a host does."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        codes = [host.process.poll() for host in hosts]
        if condition():
            return
        if any(codes) or None not in codes or time.monotonic() > deadline:
            outputs = (
                f"--- exit code {c}\n{h.output[-4000:]}" for c, h in zip(codes, hosts, strict=True)
            )
            raise AssertionError("\n".join(outputs))
        time.sleep(0.02)


def wait_for_success(hosts):
    wait_until(lambda: all(host.process.returncode == 0 for host in hosts), hosts)


def run(arguments, count, devices=1, **options):
    """Each host's results, once all have succeeded."""
    with started(arguments, count, devices, **options) as hosts:
        wait_for_success(hosts)
        return [host.results for host in hosts]


def outputs(arguments, count, devices=1, **options):
    with started(arguments, count, devices, **options) as hosts:
        wait_for_success(hosts)
        return [host.output for host in hosts]
