"""Compiles and runs one host's programs on JAX's CPU client. Every use of JAX is here."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax, xla_client
from numpy.typing import NDArray

from spmd.bridge.protobuf import with_config
from spmd.bridge.setting import Setting
from spmd_supervisor.joining import cpu, jax_private, jax_start

_OLDEST_JAX = (0, 10)
_MLIR = b"ML\xefR"
# torch_xla compiles anew each time that it gathers a sharded tensor.
_REMEMBERED = 32


def join(setting: Setting) -> Any:
    """Returns the key-value store that the hosts share, or None if there is only one host."""
    if jax_private.release(jax.__version__) < _OLDEST_JAX:
        raise RuntimeError(f"JAX is {jax.__version__}; install 0.10 or later")
    cpu.give_devices_enough_threads(os.environ, setting.devices_per_process)
    options = {
        "jax_platforms": "cpu",
        "jax_num_cpu_devices": setting.devices_per_process,
        "jax_enable_x64": True,
        "jax_enable_preemption_service": False,
    }
    for name, value in options.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]
    if setting.processes == 1:
        return None
    assert setting.address is not None
    assert setting.process is not None
    chosen = {}
    if setting.address.startswith("unix"):
        chosen["coordinator_bind_address"] = setting.address
        jax_private.keep_gloo_at("127.0.0.1")
    arguments = jax_start.fill(setting.address, setting.processes, setting.process, chosen)
    jax_start.join(jax.distributed.initialize, arguments)
    return distributed.global_state.client


class Program(NamedTuple):
    executable: Any
    fingerprint: str
    outputs: int
    optimized_code: bytes
    # The arguments of which every device holds all.
    whole: frozenset[int]


class Programs:
    def __init__(self, setting: Setting) -> None:
        unused = {setting.rank_of(i): iter(jax.local_devices(i)) for i in range(setting.processes)}
        # The CPU device that stands for each of the TPU's, in the order of their ids.
        self._devices = [next(unused[device.process_index]) for device in setting.devices()]
        self.local = [d for d in self._devices if d.process_index == jax.process_index()]
        # An untruth that nothing checks: these arrays only carry each device's own buffer.
        whole = PartitionSpec()  # type: ignore[no-untyped-call]
        self._carrier = NamedSharding(Mesh(self._devices, ("all",)), whole)
        self._compile = functools.lru_cache(_REMEMBERED)(self._compile_anew)
        self._numbers = itertools.count()
        self.held: dict[int, Program] = {}

    def compile(self, code: bytes, options: bytes) -> int:
        self.held[number := next(self._numbers)] = self._compile(code, options)
        return number

    def execute(
        self, program: Program, arguments: list[list[NDArray[Any]]]
    ) -> Iterator[NDArray[Any]]:
        """By output, and then by device. It empties `arguments`, so that one copy is held."""
        arrays = []
        while arguments:
            shards = jax.device_put(arguments.pop(), self.local)
            arrays.append(
                jax.make_array_from_single_device_arrays(shards[0].shape, self._carrier, shards)
            )
        results = program.executable.execute_sharded(arrays[::-1])
        outputs = jax.block_until_ready(results.disassemble_into_single_device_arrays())  # type: ignore[no-untyped-call]
        return (np.asarray(shard) for output in outputs for shard in output)

    def _compile_anew(self, code: bytes, serialized_options: bytes) -> Program:
        options = xla_client.CompileOptions.ParseFromString(serialized_options)
        ids = np.array([[device.id for device in self._devices]])
        options.device_assignment = xla_client.DeviceAssignment.create(ids)
        source: Any = code
        if not code.startswith(_MLIR):
            source = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(code))
        devices = xla_client.DeviceList(tuple(self._devices))
        executable = self.local[0].client.compile_and_load(source, devices, options)
        module = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
        result = xla_client.XlaComputation(module).program_shape().result_shape()
        shardings = enumerate(executable.get_parameter_shardings() or ())
        return Program(
            executable,
            hashlib.sha256(code).hexdigest()[:16],
            len(result.tuple_shapes()) if result.is_tuple() else 1,
            with_config(module),
            frozenset(i for i, s in shardings if s.type == xla_client.OpSharding.Type.REPLICATED),
        )


def checksums(new: dict[int, NDArray[Any]]) -> dict[str, int]:
    """One whole number may be XLA's random seed, which hosts are free to differ in."""
    return {
        f"{position} {array.dtype}{list(array.shape)}": zlib.crc32(array.tobytes())
        for position, array in new.items()
        if array.ndim or array.dtype.kind not in "iu"
    }
