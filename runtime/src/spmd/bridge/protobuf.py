"""The one message that PJRT wants and jaxlib has no class for."""

from __future__ import annotations

_PROGRAM_SHAPE = 4
_ONE_REPLICA_AND_PARTITION = bytes([4 << 3, 1, 5 << 3, 1])


def with_config(module: bytes) -> bytes:
    """An HloModuleProtoWithConfig around an HloModuleProto."""
    config = _field(1, _field_of(module, _PROGRAM_SHAPE)) + _ONE_REPLICA_AND_PARTITION
    return _field(1, module) + _field(2, config)


def _field(number: int, payload: bytes) -> bytes:
    length, encoded = len(payload), bytearray([number << 3 | 2])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length]) + payload


def _field_of(message: bytes, number: int) -> bytes:
    """Fields come in order, and those before the one we want all have a length."""
    position = 0
    while True:
        tag, position = _varint(message, position)
        length, position = _varint(message, position)
        if tag >> 3 == number:
            return message[position : position + length]
        position += length


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte, position = message[position], position + 1
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value, position
