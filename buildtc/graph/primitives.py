"""The graph of primitives that operators lower to.

Adding a node decides when it is computed: now, if it is arithmetic on small known values; in the weight
recipe, if it is exact arithmetic on weights; and otherwise by a kernel. A known integer may be an expression of
run-time dimensions, and a kernel that reads one gets it from a kernel that writes it down.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from buildtc.artifacts.dtypes import ITEM_BYTES, MODEL_TYPES, stored_as
from buildtc.artifacts.expressions import Condition, Dim, Expr, Undecided, as_expr, bound, product, same
from buildtc.errors import BuildtcError
from buildtc.graph.equal_sizes import EqualSizes
from buildtc.graph.evaluate import Array, can_evaluate, evaluate, plain, read
from buildtc.graph.formula import Formula, Value
from buildtc.graph.structure import MAX_ELEMENTS, MAX_KNOWN_ELEMENTS, MAX_RANK, Stored
from buildtc.graph.views import Shape, View, as_shape, is_fixed, whole
from buildtc.kernels.nest import Access, Axis, Index, Nest, Reduction, axes_of, volume
from buildtc.kernels.scalar import identity

_MOST_WRITTEN_DOWN = 64  # Elements of a tensor of expressions that a kernel can read.
_LARGEST_TABLE = 2**24  # Elements by which a tensor of the weight recipe may outgrow its sources.


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: str  # As it is stored.

    @property
    def bytes(self) -> int:
        """At most."""
        return bound(product(self.shape)) * ITEM_BYTES[self.dtype]

    @property
    def is_single(self) -> bool:
        """Whether kernels compute it in float32."""
        return stored_as(self.dtype) == "float32"


@dataclass(frozen=True)
class Node:
    """Computes one tensor. Its nests write parts that do not overlap, unless they run `in_order`."""

    names: tuple[str, ...]  # The ONNX nodes that it stands for.
    nests: tuple[Nest, ...]
    channel: int | None = None  # The dimension of the result that vectors should run along.
    in_order: bool = False
    windowed: bool = False
    full_precision: bool = False  # Whether its factors stay in float32, whatever precision the build asks for.
    earlier: tuple[Node, ...] = ()  # Nodes that its kernel runs too, and whose results exist only there.
    cuts: tuple[tuple[int, int], ...] = ()  # For such a chain on a CPU: dimensions of the result, and a band's rows.

    @property
    def output(self) -> int:
        return self.nests[0].store.tensor

    @property
    def inputs(self) -> list[int]:
        return list(dict.fromkeys(a.tensor for nest in self.nests for a in nest.reads() if a.tensor != self.output))


def _walks(position: Expr) -> bool:
    """Whether it steps evenly along an axis, as a slice does. It is then in range at every point that there is."""
    return position.is_affine and any(atom.symbols for atom, _ in position.terms)


def check_size(shape: Sequence[Dim]) -> None:
    if len(shape) > MAX_RANK or product(bound(extent) or 1 for extent in shape) > MAX_ELEMENTS:
        raise BuildtcError(
            f"a tensor of shape {[bound(extent) for extent in shape[: MAX_RANK + 1]]} is over the limit of "
            f"{MAX_ELEMENTS} elements and {MAX_RANK} dimensions. Use smaller sizes."
        )


@dataclass
class Graph:
    copies_to_pad: bool  # As the target prefers.
    tensors: list[Tensor] = field(default_factory=list)
    dimensions: list[tuple[str, int]] = field(default_factory=list)  # The name and bound of each run-time one.
    inputs: dict[str, View] = field(default_factory=dict)  # With the file's dtypes, as the caller passes them.
    outputs: dict[str, View] = field(default_factory=dict)
    values: dict[str, View] = field(default_factory=dict)  # By their ONNX names.
    guards: dict[Condition, str] = field(default_factory=dict)  # What each call must meet, and the message.
    known: dict[int, Array] = field(default_factory=dict)
    weights: dict[int, Stored] = field(default_factory=dict)
    derived: dict[int, Node] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    origin: str = ""  # The name that new tensors and nodes take.
    _written_down: dict[int, int] = field(default_factory=dict)

    @property
    def output_tensors(self) -> set[int]:
        return {view.access.tensor for view in self.outputs.values()}

    @cached_property
    def sizes(self) -> EqualSizes:
        return EqualSizes(self.dimensions)

    def is_constant(self, tensor: int) -> bool:
        return tensor in self.known or tensor in self.weights or tensor in self.derived

    def is_whole(self, access: Access, shape: Shape) -> bool:
        """Whether a nest over `shape` visits exactly the elements of the tensor, each in its own place."""
        return self.tensors[access.tensor].shape == shape and access.index == whole(shape)

    def require(self, holds: object, message: str) -> None:
        """A constraint of a shape function. If only a call can decide it, it becomes a guard in the artifact."""
        if isinstance(holds, Condition) and holds.decide() is None:
            self.guards.setdefault(holds, f"node {self.origin!r}: {self.with_names(message)}")
        elif not holds:
            raise BuildtcError(f"{self.with_names(message)}.")

    def with_names(self, text: str) -> str:
        """For a message that quotes sizes: the file's names for the run-time dimensions, in place of symbols."""
        names = {f"d{number}": name for number, (name, _) in enumerate(self.dimensions)}
        return re.sub(r"\bd\d+\b", lambda match: names.get(match[0], match[0]), text)

    def tensor(self, shape: Sequence[Dim], dtype: str = "float32") -> View:
        check_size(shape)
        if dtype not in MODEL_TYPES:
            raise BuildtcError(f"a {dtype} tensor is not supported. Export the model in float32.")
        shape = as_shape(shape)
        self.tensors.append(Tensor(self.origin, shape, stored_as(dtype)))
        return View(shape, dtype, Access(len(self.tensors) - 1, whole(shape)))

    def literal(self, value: object, dtype: str = "float32") -> View:
        """A constant that kernels read from the weights, so that its value is no part of their specs."""
        array = np.asarray(value)
        with np.errstate(all="ignore"):
            array = plain(array, dtype)
            array = array.copy() if array.dtype == object else array.astype(dtype).astype(stored_as(dtype), order="C")
        view = self.tensor(array.shape, dtype)
        self.known[view.access.tensor] = array
        return view

    def stored(self, stored: Stored) -> View:
        view = self.tensor(stored.shape, stored.dtype)
        if isinstance(stored.content, bytes):
            array = np.frombuffer(stored.content, stored.dtype).reshape(stored.shape)
            self.known[view.access.tensor] = array.astype(stored_as(stored.dtype))
        else:
            self.weights[view.access.tensor] = stored
        return view

    def value(self, view: View) -> Array | None:
        """The elements, if they are known while planning. Some may be expressions, in an array of objects."""
        access, fixed = view.access, is_fixed(view.shape) and all(i.is_static for i in view.access.index)
        if fixed and 0 in view.shape:
            return np.empty(tuple(map(int, view.shape)), stored_as(view.dtype))
        if not fixed or access.tensor not in self.known or int(view.size) > MAX_KNOWN_ELEMENTS:
            return None
        return plain(read(self.known[access.tensor], access.index, axes_of(view.shape)), stored_as(view.dtype))

    def broadcast_shape(self, *shapes: Shape) -> Shape:
        """A run-time dimension never stands for the 1 that broadcasts."""
        rank, result = max(map(len, shapes)), []
        for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            first, *others = sorted(dict.fromkeys(n for n in column if n != 1), key=lambda n: isinstance(n, Expr)) or [
                1
            ]
            for other in others:
                self.require(
                    same(first, other), f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast"
                )
            result.append(first)
        return tuple(result)

    def apply(self, op: str, *args: View | float, dtype: str = "") -> View:
        """`Formula.apply`, element by element, with numpy's broadcasting."""
        f = Formula(self.broadcast_shape(*(arg.shape for arg in args if isinstance(arg, View))))
        return self.compute(f, f.apply(op, *(f.read(a) if isinstance(a, View) else a for a in args), dtype=dtype))

    def cast(self, view: View, dtype: str) -> View:
        f = Formula(view.shape)
        return view if view.dtype == dtype else self.compute(f, f.cast(f.read(view), dtype))

    def compute(self, formula: Formula, value: Value) -> View:
        result = self.tensor(formula.shape, value.dtype)
        return self._add(result, [formula.nest(value, result.access)])

    def in_order(self, result: View, nests: Sequence[Nest]) -> View:
        """Fills a new `tensor` by running the nests, and the points of each, one after the other on one thread.
        They may read the result, and write an element again. Scatters and sorts are made of this."""
        return self._add(result, nests, in_order=True)

    def derive(self, result: View, nests: Sequence[Nest]) -> View:
        """Fills a new `tensor` in the weight recipe, by exact nests that read only constants."""
        self.derived[result.access.tensor] = Node((self.origin,), tuple(nests))
        return result

    def assemble(self, shape: Sequence[Dim], pieces: Sequence[tuple[Sequence[Dim], View]]) -> View:
        """A tensor made of views, each with its first element at the given corner. They must cover it."""
        self.require(len({view.dtype for _, view in pieces}) == 1, "the inputs must have one element type")
        result = self.tensor(shape, pieces[0][1].dtype)
        nests = []
        for corner, view in pieces:
            index = [position + start for position, start in zip(whole(view.shape), corner, strict=True)]
            nests.append(Nest(axes_of(view.shape), result.at(index), (view.access,)))
        return self._add(result, nests)

    def copy(self, view: View) -> View:
        return self.assemble(view.shape, [([0] * view.rank, view)])

    def affine(self, view: View, depth: int = 0) -> View:
        """The view, or a copy if its index map divides. This keeps maps from piling up, and inner loops simple."""
        return view if view.depth <= depth else self.copy(view)

    def reduce(
        self,
        shape: Sequence[Dim],
        dtype: str,
        reduction: Reduction,
        channel: int | None = None,
        over: tuple[Sequence[Axis], Sequence[Expr]] | None = None,
        windowed: bool = False,
    ) -> View:
        """`over` gives the axes and the index of the result, where they are not one axis per dimension.
        A `windowed` reduction reads overlapping parts of its first factor."""
        result = self.tensor(shape, dtype)
        axes, index = over or (axes_of(shape), whole(shape))
        nest = Nest(tuple(axes), result.at(index), (reduction,))
        self.require(
            {self.tensors[a.tensor].dtype for a in nest.reads()} == {stored_as(dtype)},
            "the inputs must have one element type",
        )
        if any(axis.extent == 0 for axis in reduction.axes) or any(
            0 in self.tensors[f.tensor].shape for f in reduction.factors
        ):
            nothing = reduction.initial or self.literal(identity(reduction.combine, dtype), dtype).access
            return self._add(result, [replace(nest, steps=(nothing,))], in_order=bool(over))
        return self._add(result, [nest], channel=channel, windowed=windowed or bool(reduction.guards))

    def kernel_copy(self, view: View) -> View:
        """A copy that a kernel makes, even of a constant."""
        result = self.tensor(view.shape, view.dtype)
        if 0 not in view.shape:
            self._add_kernel(Node((self.origin,), (Nest(axes_of(view.shape), result.access, (view.access,)),)))
        return result

    def _add(self, result: View, nests: Sequence[Nest], **kind: Any) -> View:
        number, dtype = result.access.tensor, stored_as(result.dtype)
        if 0 in result.shape:
            self.known[number] = np.empty([bound(extent) for extent in result.shape], dtype)
            return result
        nests = [nest for nest in nests if all(axis.extent != 0 for axis in nest.axes)]
        node = Node((self.origin,), tuple(nests), **kind)
        exact = not node.in_order and is_fixed(result.shape) and all(map(can_evaluate, nests))
        if exact and all(tensor in self.known for tensor in node.inputs) and int(result.size) <= MAX_KNOWN_ELEMENTS:
            with suppress(Undecided):
                self.known[number] = evaluate(nests, result.shape, dtype, self.known)
                return result
        constant = all(self.is_constant(tensor) and not self._is_symbolic(tensor) for tensor in node.inputs)
        if exact and constant and self._is_worth_storing(node):
            self.derived[number] = node
        else:
            self._add_kernel(node)
        return result

    def _is_worth_storing(self, node: Node) -> bool:
        """A huge table that is made from next to nothing would take the build's time and memory, and fill the file."""
        size, *sources = (product(self.tensors[tensor].shape) for tensor in (node.output, *node.inputs))
        return bool(size <= _LARGEST_TABLE + 2 * sum(sources))

    def _add_kernel(self, node: Node) -> None:
        for nest in node.nests:
            self._require_elements(nest, nest.is_indirect or node.in_order)
        nests = tuple(nest.map_accesses(lambda a: Access(self._readable(a.tensor), a.index)) for nest in node.nests)
        self.nodes.append(replace(node, nests=nests))

    def _require_elements(self, nest: Nest, also_stored: bool) -> None:
        """A call may leave a tensor empty if the nest then has no points. Otherwise a clamped index could read it."""
        sizes = [step.size for step in nest.steps if isinstance(step, Index)]
        for access in (*nest.reads(), *[nest.store] * also_stored):
            places = zip(self.tensors[access.tensor].shape, access.index, strict=True)
            sizes += [size for size, i in places if isinstance(size, Expr) and not _walks(i)]
        for size in sizes:
            if isinstance(size, Expr) and size.low < 1 and volume(nest.all_axes) % size != 0:
                self.require(size >= 1, "a dimension that is known only at run time must not be empty")

    def _is_symbolic(self, tensor: int) -> bool:
        return tensor in self.known and self.known[tensor].dtype == object

    def _readable(self, tensor: int) -> int:
        if not self._is_symbolic(tensor):
            return tensor
        if tensor not in self._written_down:
            values = self.known[tensor]
            self.require(values.size <= _MOST_WRITTEN_DOWN, f"over {_MOST_WRITTEN_DOWN} run-time sizes form one tensor")
            result, nests = self.tensor(values.shape, self.tensors[tensor].dtype), []
            for index in np.ndindex(values.shape):
                f = Formula([])
                nests.append(
                    f.nest(f.cast(f.position(values.item(index)), result.dtype), result.at(list(map(as_expr, index))))
                )
            self.nodes.append(Node((self.origin,), tuple(nests)))
            self._written_down[tensor] = result.access.tensor
        return self._written_down[tensor]
