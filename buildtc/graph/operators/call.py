"""What an operator's lowering is given: checked access to one node's inputs and attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from buildtc.artifacts.expressions import Dim, Undecided, as_dim
from buildtc.errors import BuildtcError
from buildtc.graph.evaluate import Array
from buildtc.graph.primitives import Graph
from buildtc.graph.structure import DTYPES, Body, Operation
from buildtc.graph.views import View

T = TypeVar("T")


class Call:
    """Remembers what the lowering looked at. A node with anything else is refused, never half understood."""

    def __init__(
        self,
        graph: Graph,
        operation: Operation,
        opset: int,
        inputs: Sequence[View | None],
        subgraph: Callable[[Body, Sequence[View]], list[View]] = lambda body, inputs: [],
    ) -> None:
        """`subgraph` lowers one of the node's graphs on the given inputs."""
        self.graph, self.operation, self.opset, self.subgraph = graph, operation, opset, subgraph
        self._inputs = inputs
        self._unread_inputs = {number for number, view in enumerate(inputs) if view}
        self._unread_attributes = set(operation.attributes)

    def require(self, holds: object, message: str) -> None:
        """A constraint of the operator's shape function."""
        self.graph.require(holds, message)

    def finish(self) -> None:
        self.require(not self._unread_attributes, f"attributes {sorted(self._unread_attributes)} are not supported")
        self.require(not self._unread_inputs, f"it has more inputs than opset {self.opset} allows")

    def optional(self, number: int) -> View | None:
        self._unread_inputs.discard(number)
        return self._inputs[number] if number < len(self._inputs) else None

    def input(self, number: int = 0) -> View:
        view = self.optional(number)
        if view is None:
            raise BuildtcError(f"input {number} is missing.")
        return view

    def typed(self, number: int, *kinds: str) -> View:
        """An input whose type is of one of the kinds "float", "int", "uint" and "bool"."""
        view = self.input(number)
        self.require(view.dtype.startswith(kinds), f"input {number} must be {' or '.join(kinds)}, not {view.dtype}")
        return view

    def floats(self, number: int = 0) -> View:
        return self.typed(number, "float")

    def numbers(self, number: int = 0) -> View:
        return self.typed(number, "float", "int", "uint")

    def scalar(self, number: int) -> View:
        view = self.input(number)
        self.require(set(view.shape) <= {1}, f"input {number} must be a scalar")
        return view.reshaped([])

    def dtype(self, name: str, default: str | None = None) -> str:
        """The element type that an attribute gives by its number."""
        if default and name not in self.operation.attributes:
            return default
        number = self.attribute(name, int)
        self.require(number in DTYPES, f"attribute {name!r} is element type {number}, which is not supported")
        return DTYPES[number][0]

    def inputs(self) -> list[View]:
        return [self.input(number) for number in range(max(1, len(self._inputs)))]

    def known(self, number: int) -> Array:
        """Plain numbers. `known_sizes` also takes expressions of run-time dimensions."""
        value = self.known_or_sizes(number)
        if value.dtype == object:
            raise Undecided
        return value

    def known_or_sizes(self, number: int) -> Array:
        """An array of objects, if any element is an expression."""
        value = self.graph.value(self.input(number))
        if value is None:
            raise BuildtcError(
                f"input {self.operation.inputs[number]!r} must be a small constant, or follow from shapes alone."
            )
        return value

    def known_sizes(self, number: int) -> tuple[Dim, ...]:
        value = self.known_or_sizes(number)
        whole = self.input(number).dtype.startswith(("int", "uint"))
        self.require(whole and value.ndim <= 1, f"input {number} must be a list of integers")
        return tuple(map(as_dim, value.reshape(-1).tolist()))

    def known_ints(self, number: int) -> tuple[int, ...]:
        return tuple(map(int, self.known_sizes(number)))

    def attribute(self, name: str, kind: type[T], default: T | None = None) -> T:
        """The attribute is required if there is no default."""
        self._unread_attributes.discard(name)
        value = self.operation.attributes.get(name, default)
        if not isinstance(value, kind):
            raise BuildtcError(f"attribute {name!r} is missing, or has the wrong type.")
        return value

    def ints(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        values: tuple[Any, ...] = self.attribute(name, tuple, None if default is None else tuple(default))
        self.require(all(isinstance(value, int) for value in values), f"attribute {name!r} must hold integers")
        return values

    def moved_sizes(self, name: str, since: int, number: int, default: Sequence[Dim] | None = None) -> tuple[Dim, ...]:
        """A list that was an attribute until opset `since` made it input `number`."""
        if default is not None and not (
            name in self.operation.attributes if self.opset < since else self.optional(number)
        ):
            return tuple(default)
        return self.ints(name) if self.opset < since else self.known_sizes(number)

    def moved_ints(self, name: str, since: int, number: int, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(map(int, self.moved_sizes(name, since, number, default)))

    def dim(self, axis: int, rank: int) -> int:
        self.require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
        return axis % rank

    def dims(self, axes: Sequence[int], rank: int) -> list[int]:
        dims = [self.dim(axis, rank) for axis in axes]
        self.require(len(set(dims)) == len(dims), f"the axes {list(axes)} name a dimension twice")
        return dims


Lowering = Callable[[Call], View | list[View]]
L = TypeVar("L", bound=Lowering)

OPERATORS: dict[str, Lowering] = {}


def operator(*op_types: str) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        OPERATORS.update(dict.fromkeys(op_types, lowering))
        return lowering

    return register
