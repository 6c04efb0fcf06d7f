"""Lifts large tensors out of an ONNX file before protobuf parses it, which would copy every one of them twice."""

from __future__ import annotations

import os
from collections.abc import Iterator

_LARGE_BYTES = 1 << 14
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _FLOAT = 2, 4, 9, b"\x01"
# The fields that lead to tensors, by their numbers in onnx.proto.
_INNER = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
}


def lift(content: memoryview) -> tuple[memoryview, dict[bytes, slice]]:
    """The file with a unique token as the `raw_data` of each large tensor, and where in the file each one lies.

    A file that is not well formed comes back as it is, for protobuf to refuse.
    """
    lifted: dict[bytes, slice] = {}
    try:
        return memoryview(_rewrite(content, 0, "model", lifted)), lifted
    except (IndexError, KeyError):
        return content, {}


def _rewrite(message: memoryview, offset: int, kind: str, lifted: dict[bytes, slice]) -> bytes:
    fields = list(_fields(message))
    payloads = {_RAW_DATA}
    if kind == "tensor":
        numbers = [number for number, _, _ in fields]
        types = [whole[-1:] for number, whole, _ in fields if number == _DATA_TYPE]
        if types == [_FLOAT] and numbers.count(_FLOAT_DATA) == 1 and _RAW_DATA not in numbers:
            payloads.add(_FLOAT_DATA)  # Packed floats are their raw bytes.
    pieces: list[bytes | memoryview] = []
    for number, whole, body in fields:
        offset += len(whole)  # Now that of the field's end.
        if len(body) < _LARGE_BYTES:
            pieces.append(whole)
        elif kind == "tensor" and number in payloads:
            lifted[token := os.urandom(16)] = slice(offset - len(body), offset)
            pieces.append(_sized(_RAW_DATA, token))
        elif inner := _INNER.get(kind, {}).get(number):
            pieces.append(_sized(number, _rewrite(body, offset - len(body), inner, lifted)))
        else:
            pieces.append(whole)
    return b"".join(pieces)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, all its bytes, and its body if it has a length."""
    end = 0
    while (start := end) < len(message):
        tag, end = _read_varint(message, start)
        size = 0
        if tag & 7 == _VARINT:
            _, end = _read_varint(message, end)
        elif tag & 7 == _SIZED:
            size, end = _read_varint(message, end)
        else:
            end += _FIXED_BYTES[tag & 7]
        end += size
        if end > len(message) or tag < 8:
            raise IndexError
        yield tag >> 3, message[start:end], message[end - size : end]


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        value, position = value | (byte & 0x7F) << shift, position + 1
        if byte < 0x80:
            return value, position
    raise IndexError


def _sized(number: int, body: bytes) -> bytes:
    header, size = [number << 3 | _SIZED], len(body)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + body
