"""Compiles and runs one host's programs for plugin.cc, on JAX's CPU client. It needs only JAX.

BRIDGE_TOPOLOGY names the file that `support.describe` wrote, BRIDGE_HOST says which of its hosts
this is, and BRIDGE_COORDINATOR is where the first host's sidecar listens.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import struct
import traceback

import jax
import ml_dtypes
import numpy as np
from jax._src.lib import xla_client
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

COMPILE, EXECUTE = range(2)
# In the order of PJRT_Buffer_Type, which counts from 1.
TYPES = [*map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])]
TYPES.append(np.dtype(ml_dtypes.bfloat16))


class Channel:
    """The other end of channel.h."""

    def __init__(self):
        self._stream = socket.socket(fileno=0).makefile("rwb")

    def take(self):
        if len(data := self._stream.read(8)) < 8:
            raise EOFError
        return struct.unpack("q", data)[0]

    def take_bytes(self):
        return self._stream.read(self.take())

    def take_array(self):
        dtype = TYPES[self.take() - 1]
        shape = [self.take() for _ in range(self.take())]
        return np.frombuffer(self.take_bytes(), dtype).reshape(shape)

    def send(self, *values):
        for value in values:
            if isinstance(value, bytes):
                self._stream.write(struct.pack("q", len(value)) + value)
            else:
                self._stream.write(struct.pack("q", value))
        self._stream.flush()


def join(topology, host):
    """The CPU device that stands for each of the topology's, in the order of their ids."""
    processes, coordinator = topology["process_of_host"], os.environ["BRIDGE_COORDINATOR"]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", len(topology["devices"]) // len(processes))
    jax.config.update("jax_enable_x64", True)
    on_loopback = coordinator.startswith("127.")
    if on_loopback:
        make = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
    if len(processes) > 1:
        jax.distributed.initialize(
            coordinator,
            len(processes),
            host,
            coordinator_bind_address=coordinator if on_loopback else None,
            cluster_detection_method="deactivate",
        )
    unused = {process: iter(jax.local_devices(i)) for i, process in enumerate(processes)}
    return [next(unused[device["process"]]) for device in topology["devices"]]


def description(topology, host):
    yield from (topology["process_of_host"][host], len(topology["devices"]))
    for device in topology["devices"]:
        yield from (device["id"], device["process"], device["kind"].encode())
        yield from (len(device["coords"]), *device["coords"], len(device["attributes"]))
        for name, value in device["attributes"].items():
            yield from (name.encode(), value)


class Programs:
    def __init__(self, devices):
        self._devices = devices
        self.local = [device for device in devices if device.process_index == jax.process_index()]
        # An untruth that nothing checks: these arrays only carry each device's own buffer.
        self._carrier = NamedSharding(Mesh(devices, "all"), PartitionSpec())
        self._compiled = []

    def compile(self, code, serialized_options):
        options = xla_client.CompileOptions.ParseFromString(serialized_options)
        ids = np.array([[device.id for device in self._devices]])
        options.device_assignment = xla_client.DeviceAssignment.create(ids)
        if not code.startswith(b"ML\xefR"):
            code = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(code))
        devices = xla_client.DeviceList(tuple(self._devices))
        self._compiled.append(self.local[0].client.compile_and_load(code, devices, options))
        module = self._compiled[-1].hlo_modules()[0].as_serialized_hlo_module_proto()
        result = xla_client.XlaComputation(module).program_shape().result_shape()
        outputs = len(result.tuple_shapes()) if result.is_tuple() else 1
        return [len(self._compiled) - 1, outputs, with_config(module)]

    def execute(self, number, arguments):
        arrays = [
            jax.make_array_from_single_device_arrays(
                shards[0].shape, self._carrier, jax.device_put(shards, self.local)
            )
            for shards in arguments
        ]
        results = self._compiled[number].execute_sharded(arrays)
        reply = []
        for output in results.disassemble_into_single_device_arrays():
            for shard in map(np.asarray, output):
                reply += [TYPES.index(shard.dtype) + 1, shard.ndim, *shard.shape, shard.tobytes()]
        return reply


def with_config(module):
    """An HloModuleProtoWithConfig around an HloModuleProto. jaxlib has no class for either."""
    program_shape = _field_of(module, 4)
    one_replica_and_partition = bytes([4 << 3, 1, 5 << 3, 1])
    return _field(1, module) + _field(2, _field(1, program_shape) + one_replica_and_partition)


def _field(number, payload):
    length, encoded = len(payload), bytearray([number << 3 | 2])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length]) + payload


def _field_of(message, number):
    """Fields come in order, and those before the one we want all have a length."""
    position = 0
    while True:
        tag, position = _varint(message, position)
        length, position = _varint(message, position)
        if tag >> 3 == number:
            return message[position : position + length]
        position += length


def _varint(message, position):
    value = shift = 0
    while True:
        byte, position = message[position], position + 1
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value, position


def serve(channel, programs):
    while True:
        if channel.take() == COMPILE:
            work = functools.partial(programs.compile, channel.take_bytes(), channel.take_bytes())
        else:
            number, count = channel.take(), channel.take()
            arguments = [[channel.take_array() for _ in programs.local] for _ in range(count)]
            work = functools.partial(programs.execute, number, arguments)
        try:
            reply = [b"", *work()]
        except Exception:
            reply = [traceback.format_exc().encode()]
        channel.send(*reply)


def main():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The script needs its devices to save.
    with open(os.environ["BRIDGE_TOPOLOGY"]) as file:
        topology = json.load(file)
    host, channel = int(os.environ["BRIDGE_HOST"]), Channel()
    programs = Programs(join(topology, host))
    channel.send(*description(topology, host))
    with contextlib.suppress(EOFError, ConnectionError):
        serve(channel, programs)


if __name__ == "__main__":
    main()
