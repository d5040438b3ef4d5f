"""Gives torch_xla the plugin, in the script's process. Nothing runs until it opens its devices."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from spmd.bridge import building, whereabouts
from spmd.bridge.setting import VARIABLE, WITHOUT_IT, Lacking, Setting

# The sidecar takes this very copy of the runtime, and nothing else from the folder that holds it.
_SIDECAR = """
import importlib.machinery, importlib.util, sys
for name in ("spmd", "spmd_supervisor"):
    spec = importlib.machinery.PathFinder.find_spec(name, [sys.argv[1]])
    spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
from spmd.bridge.sidecar import main
main(*map(int, sys.argv[2:]))
"""
# The script's settings for its own JAX, and what would turn the supervisor's hook on.
_NOT_FOR_THE_SIDECAR = ("JAX_", "TPU_", "MEGASCALE_", "SPMD_NOTES_DIR")

# Every device's temporaries are in this one machine, and this order of work takes a third off them.
_LEAST_MEMORY = "--xla_cpu_enable_concurrency_optimized_scheduler=false"


@functools.cache
def offer(torch_xla: Any) -> None:
    """Call it as SPMD is turned on. It does nothing unless the launcher asks for the bridge."""
    if VARIABLE not in os.environ:
        return
    if torch_xla._XLAC._xla_runtime_is_initialized():
        raise RuntimeError(
            "the script has used an XLA device before turning SPMD on, so these local hosts cannot "
            "be joined. Call spmd.torch.init() or use_spmd() first, or set XLA_USE_SPMD=1 in `env`"
        )

    def library_path(plugin: object) -> str:
        return _open(torch_xla)

    plugin = type("Bridge", (torch_xla.tpu.TpuPlugin,), {"library_path": library_path})
    torch_xla.plugins.use_dynamic_plugins()
    torch_xla.plugins.register_plugin("TPU", plugin())
    torch_xla.runtime.set_device_type("TPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    # Above this many arguments torch_xla packs them in a tuple, which only a TPU takes.
    os.environ["XLA_PARAMETER_WRAPPING_THREADSHOLD"] = str(2**31 - 1)


@functools.cache
def _open(torch_xla: Any) -> str:
    require_jax()
    plugin = building.built_plugin(os.environ)
    for name, value in _tpu_variables(Setting.of(os.environ)).items():
        os.environ.setdefault(name, value)
    _keep_no_programs(torch_xla)
    # Then a script is still at the line that began a program when the program goes wrong.
    os.environ["XLA_SYNC_WAIT"] = "1"
    _start_sidecar()
    return str(plugin)


def require_jax() -> None:
    if importlib.util.find_spec("jax") is None:
        raise Lacking(
            f"PyTorch/XLA on several local hosts computes with JAX, which {sys.executable} lacks. "
            f"Install it with the extra `torch-local` or `pip install jax`, {WITHOUT_IT}"
        )


def _tpu_variables(setting: Setting) -> dict[str, str]:
    """What torch_xla's `host_index`, `get_master_ip` and `tpu.version` read."""
    assert setting.process is not None
    return {
        "TPU_WORKER_ID": str(setting.process % setting.processes_per_slice),
        "TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * setting.processes_per_slice),
        "TPU_ACCELERATOR_TYPE": setting.tpu or "v5litepod-4",
    }


def _keep_no_programs(torch_xla: Any) -> None:
    """The plugin cannot store a program, so a script's compilation cache is left as it is."""
    os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None)
    torch_xla.runtime.initialize_cache = lambda path, readonly=False: None


def _start_sidecar() -> None:
    (requests, served), (asked, asking) = socket.socketpair(), socket.socketpair()
    theirs = [served.fileno(), asking.fileno()]
    # Read only if it dies. JAX aborts at length when the first host ends, which need be no fault.
    log, path = tempfile.mkstemp(prefix="spmdjob-")
    os.unlink(path)
    home = Path(__file__).parents[2]
    env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_FOR_THE_SIDECAR)}
    env.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**20))  # As the plugin does, for its reason.
    env["XLA_FLAGS"] = f"{_LEAST_MEMORY} {env.get('XLA_FLAGS', '')}"
    with served, asking:
        sidecar = subprocess.Popen(
            [sys.executable, "-P", "-c", _SIDECAR, *map(str, [home, os.getpid(), *theirs])],
            env=env,
            stdin=subprocess.DEVNULL,
            # For its warnings.
            stdout=2,
            stderr=log,
            pass_fds=theirs,
        )
    os.environ["SPMD_BRIDGE_FDS"] = f"{requests.fileno()} {log}"
    threading.Thread(
        target=whereabouts.answer, args=[asked], name="spmd-bridge", daemon=True
    ).start()
    atexit.register(_end_sidecar, sidecar, requests, os.getpid())


def _end_sidecar(sidecar: subprocess.Popen[bytes], requests: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        requests.shutdown(socket.SHUT_WR)
        sidecar.wait()
