"""The graph of primitives that operators lower to.

Adding a node decides when it is computed: now, if it is arithmetic on small known values; in the weight
recipe, if it is exact arithmetic on weights; and otherwise by a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from buildtc.artifacts.expressions import Expr
from buildtc.errors import BuildtcError
from buildtc.graph.evaluate import Array, can_evaluate, evaluate, read
from buildtc.graph.structure import DTYPES, MAX_ELEMENTS, MAX_KNOWN_ELEMENTS, MAX_RANK, Stored
from buildtc.graph.views import Shape, View, whole
from buildtc.kernels.nest import Access, Apply, Axis, Nest, Reduction, Step, axes_of

FLOAT = "float32"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Node:
    """Computes one tensor. Its nests write parts that do not overlap."""

    names: tuple[str, ...]  # The ONNX nodes that it stands for.
    nests: tuple[Nest, ...]
    channel: int | None = None  # The dimension of the result that vectors should run along.

    @property
    def output(self) -> int:
        return self.nests[0].store.tensor

    @property
    def inputs(self) -> list[int]:
        return list(dict.fromkeys(access.tensor for nest in self.nests for access in nest.reads()))


def check_size(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK or prod(extent or 1 for extent in shape) > MAX_ELEMENTS:
        raise BuildtcError(
            f"a tensor of shape {list(shape[: MAX_RANK + 1])} is over the limit of {MAX_ELEMENTS} elements "
            f"and {MAX_RANK} dimensions. Use smaller sizes."
        )


@dataclass
class Graph:
    copies_to_pad: bool  # As the target prefers.
    tensors: list[Tensor] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)
    known: dict[int, Array] = field(default_factory=dict)
    weights: dict[int, int] = field(default_factory=dict)  # To the weight's number in the file.
    derived: dict[int, Node] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    origin: str = ""  # The name that new tensors and nodes take.

    def is_constant(self, tensor: int) -> bool:
        return tensor in self.known or tensor in self.weights or tensor in self.derived

    def is_whole(self, access: Access, shape: Shape) -> bool:
        """Whether a nest over `shape` visits exactly the elements of the tensor, each in its own place."""
        return self.tensors[access.tensor].shape == shape and access.index == whole(shape)

    def tensor(self, shape: Sequence[int], dtype: str = FLOAT) -> View:
        check_size(shape)
        self.tensors.append(Tensor(self.origin, tuple(shape), dtype))
        return View(tuple(shape), dtype, Access(len(self.tensors) - 1, whole(shape)))

    def literal(self, value: object, dtype: str = FLOAT) -> View:
        """A constant that kernels read from the weights, so that its value is no part of their specs."""
        array = np.array(value, dtype, order="C")
        view = self.tensor(array.shape, dtype)
        self.known[view.access.tensor] = array
        return view

    def stored(self, stored: Stored) -> View:
        if all(stored.dtype != name for name, _, _ in DTYPES.values()):
            raise BuildtcError(f"a {stored.dtype} tensor is not supported. Export the model in float32.")
        check_size(stored.shape)
        if isinstance(stored.content, bytes):
            return self.literal(np.frombuffer(stored.content, stored.dtype).reshape(stored.shape), stored.dtype)
        view = self.tensor(stored.shape, stored.dtype)
        self.weights[view.access.tensor] = stored.content
        return view

    def value(self, view: View) -> Array | None:
        """The elements, if they are known while planning."""
        if view.access.tensor not in self.known or prod(view.shape) > MAX_KNOWN_ELEMENTS:
            return None
        return read(self.known[view.access.tensor], view.access.index, axes_of(view.shape))

    def apply(self, op: str, *args: View | float) -> View:
        """An operation of `kernels.scalar`, element by element, with numpy's broadcasting."""
        views = [arg for arg in args if isinstance(arg, View)]
        shape = broadcast_shape(*(view.shape for view in views))
        steps: list[Step] = [arg.broadcast(shape).access if isinstance(arg, View) else float(arg) for arg in args]
        result = self.tensor(shape, _one_dtype(views))
        return self._add(result, [Nest(axes_of(shape), result.access, (*steps, Apply(op, tuple(range(len(args))))))])

    def assemble(self, shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], View]]) -> View:
        """A tensor made of views, each with its first element at the given corner. They must cover it."""
        result = self.tensor(shape, _one_dtype([view for _, view in pieces]))
        nests = []
        for corner, view in pieces:
            if 0 not in view.shape:
                index = [position + start for position, start in zip(whole(view.shape), corner, strict=True)]
                nests.append(Nest(axes_of(view.shape), result.at(index), (view.access,)))
        return self._add(result, nests)

    def copy(self, view: View) -> View:
        return self.assemble(view.shape, [([0] * view.rank, view)])

    def affine(self, view: View) -> View:
        """The view, or a copy if its index map divides. This keeps maps from piling up, and inner loops simple."""
        return view if view.is_affine else self.copy(view)

    def reduce(
        self,
        shape: Sequence[int],
        reduction: Reduction,
        channel: int | None = None,
        over: tuple[Sequence[Axis], Sequence[Expr]] | None = None,
    ) -> View:
        """`over` gives the axes and the index of the result, where they are not one axis per dimension."""
        result = self.tensor(shape)
        axes, index = over or (axes_of(shape), whole(shape))
        return self._add(result, [Nest(tuple(axes), result.at(index), (reduction,))], channel)

    def _add(self, result: View, nests: Sequence[Nest], channel: int | None = None) -> View:
        node, number = Node((self.origin,), tuple(nests), channel), result.access.tensor
        exact = all(map(can_evaluate, nests))
        if exact and all(t in self.known for t in node.inputs) and prod(result.shape) <= MAX_KNOWN_ELEMENTS:
            self.known[number] = evaluate(nests, result.shape, result.dtype, self.known)
            return result
        for tensor in (self.tensors[t] for t in (*node.inputs, number)):
            if tensor.dtype != FLOAT:
                raise BuildtcError(f"kernels compute in float32 only, not {tensor.dtype}. Export the model in float32.")
        if not nests or any(axis.extent == 0 for nest in nests for axis in _all_axes(nest)):
            raise BuildtcError("kernels do not take empty tensors. Give every dimension a size of 1 or more.")
        if exact and all(map(self.is_constant, node.inputs)):
            self.derived[number] = node
        else:
            self.nodes.append(node)
        return result


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(column) - {1} for column in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(column) > 1 for column in columns):
        raise BuildtcError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast.")
    return tuple(max(column, default=1) for column in columns)


def _one_dtype(views: Sequence[View]) -> str:
    dtypes = sorted({view.dtype for view in views})
    if len(dtypes) > 1:
        raise BuildtcError(f"the inputs mix {' and '.join(dtypes)}. Export the model in float32.")
    return dtypes[0]


def _all_axes(nest: Nest) -> tuple[Axis, ...]:
    return nest.axes + (nest.reduction.axes if nest.reduction else ())
