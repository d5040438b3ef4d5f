"""The sidecar's end of the socket to the plugin. `plugin/channel.h` is the other."""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Iterable
from typing import Any, Union

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Value = Union[int, bytes, NDArray[Any]]

_NUMBER = struct.Struct("q")
_EIGHT_BITS = ("e5m2", "e4m3fn", "e4m3b11fnuz", "e5m2fnuz", "e4m3fnuz")
# By PJRT's numbers for them, which count from 1.
_TYPES: list[np.dtype[Any]] = [
    *map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]),
    *map(np.dtype, [ml_dtypes.bfloat16, "c8", "c16"]),
    *(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in _EIGHT_BITS),
]


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._stream = self._socket.makefile("rwb")

    def has_a_request(self, seconds: float) -> bool:
        """The plugin sends one only after the last reply, so none can be in the stream's buffer."""
        return bool(select.select([self._socket], [], [], seconds)[0])

    def take(self) -> int:
        return int(_NUMBER.unpack(self._read(_NUMBER.size))[0])

    def take_list(self) -> list[int]:
        return [self.take() for _ in range(self.take())]

    def take_bytes(self) -> bytes:
        return self._read(self.take())

    def take_array(self) -> NDArray[Any]:
        dtype, shape = _TYPES[self.take() - 1], self.take_list()
        return np.frombuffer(self.take_bytes(), dtype).reshape(shape)

    def send(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value, np.ndarray):
                numbers = [_TYPES.index(value.dtype) + 1, value.ndim, *value.shape, value.nbytes]
                self._stream.write(b"".join(map(_NUMBER.pack, numbers)) + value.tobytes())
            elif isinstance(value, bytes):
                self._stream.write(_NUMBER.pack(len(value)) + value)
            else:
                self._stream.write(_NUMBER.pack(value))
        self._stream.flush()

    def _read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise EOFError
        return data
