"""Frozen values as bytes, for passing between stages. Equal values give equal bytes."""

from __future__ import annotations

from typing import Any

import msgpack

from buildtc.artifacts.expressions import Expr, from_plain, to_plain
from buildtc.kernels.nest import Access, Along, Apply, Axis, Constant, Guard, Index, Mix, Nest, Position, Reduction

_TAG = ""


def encode(value: object) -> bytes:
    """Plain data, expressions and dataclasses, nested in any way."""
    return bytes(msgpack.packb(value, default=_record))


def decode(data: bytes | memoryview, *classes: type) -> Any:
    """The inverse of `encode`. It builds only the parts of a nest and the given dataclasses."""
    known = {
        cls.__name__: cls
        for cls in (Access, Along, Apply, Axis, Constant, Guard, Index, Mix, Nest, Position, Reduction, *classes)
    }

    def revive(record: dict[str, Any]) -> object:
        if _TAG not in record:
            return record
        name, *fields = record[_TAG]
        if name == "Expr":
            return from_plain(fields[0])
        return known[name](*fields)

    return msgpack.unpackb(data, object_hook=revive, use_list=False)


def _record(value: Any) -> dict[str, list[object]]:
    if isinstance(value, Expr):
        return {_TAG: ["Expr", to_plain(value)]}
    return {_TAG: [type(value).__name__, *(getattr(value, name) for name in value.__dataclass_fields__)]}
