"""Frozen values as bytes, for passing between stages. Equal values give equal bytes."""

from __future__ import annotations

from typing import Any

import msgpack

from buildtc.artifacts.expressions import Atom, Expr
from buildtc.kernels.nest import Access, Apply, Axis, Guard, Nest, Reduction

_TAG = ""


def encode(value: object) -> bytes:
    """Plain data, expressions and dataclasses, nested in any way."""
    return bytes(msgpack.packb(value, default=_record))


def decode(data: bytes | memoryview, *classes: type) -> Any:
    """The inverse of `encode`. It builds only the parts of a nest and the given dataclasses."""
    known = {cls.__name__: cls for cls in (Access, Apply, Axis, Guard, Nest, Reduction, *classes)}

    def revive(record: dict[str, Any]) -> object:
        if _TAG not in record:
            return record
        name, *fields = record[_TAG]
        if name == "Expr":
            return Expr(tuple((Atom(*atom), factor) for atom, factor in fields[0]), fields[1])
        return known[name](*fields)

    return msgpack.unpackb(data, object_hook=revive, use_list=False)


def _record(value: Any) -> dict[str, list[object]]:
    if isinstance(value, Expr):
        return {_TAG: ["Expr", value.terms, value.constant]}
    return {_TAG: [type(value).__name__, *(getattr(value, name) for name in value.__dataclass_fields__)]}
