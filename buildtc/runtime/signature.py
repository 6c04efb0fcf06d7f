"""What a model takes and gives on one call: checks the inputs' shapes, and evaluates the stored expressions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from buildtc.artifacts.expressions import Expr, from_plain
from buildtc.errors import UsageError
from buildtc.runtime.backend import as_array
from buildtc.runtime.metadata import Metadata, TensorInfo

_REMEMBERED = 256  # Sets of input shapes.


class Sizes(NamedTuple):
    dims: dict[str, int]  # Each run-time dimension, in order, by its symbol.
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def dimension_bounds(ours: dict[str, Any]) -> dict[str, int]:
    """By symbol, from graph.json's `metadata`."""
    return {f"d{number}": entry["bound"] for number, entry in enumerate(ours["dimensions"])}


def _shape(name: str, value: Any) -> tuple[int, ...]:
    """A device's array has a shape, and cannot be converted."""
    return tuple(value.shape) if hasattr(value, "shape") else as_array(name, value).shape


class Signature:
    def __init__(self, metadata: Metadata, graph: memoryview) -> None:
        ours = json.loads(bytes(graph))["metadata"]
        self._steps = [names for names in ours["onnx_nodes"] if names]
        self._names = [info.name for info in metadata.inputs]
        self.bounds = dimension_bounds(ours)
        self.fixed = None if ours["dimensions"] else Sizes({}, metadata.inputs, metadata.outputs)
        self._resolve = lru_cache(_REMEMBERED)(_Rules(metadata, ours).resolve)

    def sizes(self, inputs: Sequence[Any]) -> Sizes:
        """The caller then checks each input against its entry."""
        return self.fixed or self._resolve(tuple(map(_shape, self._names, inputs)))

    def bad_index(self, step: int) -> UsageError:
        return UsageError(f"node {self._steps[step][0]!r}: an index is out of range. Check the values of the inputs.")


class _Rules:
    def __init__(self, metadata: Metadata, ours: dict[str, Any]) -> None:
        self._metadata = metadata
        self._dimensions = dict(zip(dimension_bounds(ours), ours["dimensions"], strict=True))
        self._inputs, self._outputs = (
            [list(map(from_plain, s)) for s in ours[k]] for k in ("input_shapes", "output_shapes")
        )
        self._guards = [(from_plain(guard["value"]), guard["equality"], guard["message"]) for guard in ours["guards"]]

    def resolve(self, shapes: tuple[tuple[int, ...], ...]) -> Sizes:
        dims: dict[str, int] = {}
        sources: dict[str, str] = {}
        for info, declared, shape in zip(self._metadata.inputs, self._inputs, shapes, strict=True):
            if len(shape) != len(declared) or any(not d.terms and d != n for d, n in zip(declared, shape, strict=True)):
                wanted = ", ".join(self._dimensions[repr(d)]["name"] if d.terms else repr(d) for d in declared)
                raise UsageError(f"input {info.name!r} has shape {shape}, but the model was built for ({wanted}).")
            for symbol, size in ((repr(d), n) for d, n in zip(declared, shape, strict=True) if d.terms):
                name, most = self._dimensions[symbol]["name"], self._dimensions[symbol]["bound"]
                source = f"input {info.name!r} has {name} = {size}"
                if not 1 <= size <= most:
                    raise UsageError(f"{source}, but it must be from 1 to {most}. Pass that, or raise its up_to.")
                if dims.setdefault(symbol, size) != size:
                    raise UsageError(f"{source}, but {sources[symbol]}. They must be equal.")
                sources.setdefault(symbol, source)
        for value, equality, message in self._guards:
            if (result := value.evaluate(dims)) < 0 or (equality and result):
                raise UsageError(f"{' and '.join(sources[symbol] for symbol in value.dimensions())}, but at {message}.")

        def sized(infos: Sequence[TensorInfo], shapes: Sequence[Sequence[Expr]]) -> tuple[TensorInfo, ...]:
            pairs = zip(infos, shapes, strict=True)
            return tuple(info._replace(shape=tuple(n.evaluate(dims) for n in shape)) for info, shape in pairs)

        ordered = {symbol: dims[symbol] for symbol in self._dimensions}
        return Sizes(ordered, sized(self._metadata.inputs, self._inputs), sized(self._metadata.outputs, self._outputs))
