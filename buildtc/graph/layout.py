"""Chooses the order of each tensor's dimensions in memory.

Convolutions and poolings write channels last, so that a vector holds adjacent channels. Other nodes follow
the order of what they read. Inputs and outputs keep the file's row-major order, at the cost of a copy where
a kernel needs another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from buildtc.artifacts.expressions import Dim, Expr, bound, dot, product
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.views import Shape, row_major, whole
from buildtc.kernels.axes import average_stride
from buildtc.kernels.nest import Access, Nest, axes_of, indices, volume

_REREADS = 2  # Of each element, on average.
_WORTH_A_COPY = 1 << 14  # Elements of a result.


class Layout:
    """Making one adds the copies that it needs to the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._strides: dict[int, Shape] = {}
        self._copies: dict[object, Access] = {}
        outputs = graph.output_tensors
        self._neighbours = _wanted_neighbours(graph)
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            shape, channel = graph.tensors[node.output].shape, node.channel
            if channel is None or shape[channel] == 1:
                node = self._with_plain_factors(node, None)
                natural = node.output in outputs or node.in_order
                order = list(range(len(shape))) if natural else self._joined(node.output, self._order_read(node))
                self._place(self._with_adjacent_sources(node, order), order)
                continue
            node, order = self._with_plain_factors(node, channel), _last(channel, len(shape))
            if node.output not in outputs:
                self._place(node, self._joined(node.output, order))
            elif row_major(shape)[channel] != 1:
                (nest,) = node.nests
                inner = self._like(node.output)
                self._place(replace(node, nests=(replace(nest, store=Access(inner, nest.store.index)),)), order)
                self._copy(node, inner, node.output, range(len(shape)))
            else:
                self._place(node, range(len(shape)))

    def strides(self, tensor: int) -> Shape:
        """In elements."""
        if tensor not in self._strides:
            self._strides[tensor] = row_major(self._graph.tensors[tensor].shape)
        return self._strides[tensor]

    def order(self, tensor: int) -> list[int]:
        """The dimensions of more than one element, outermost first."""
        dims = [dim for dim, extent in enumerate(self._graph.tensors[tensor].shape) if extent != 1]
        return sorted(dims, key=lambda dim: -bound(self.strides(tensor)[dim]))

    def pad(self, tensor: int, multiple: int) -> None:
        """Leave room after the innermost dimension, up to a multiple of elements."""
        order, shape = self.order(tensor), list(self._graph.tensors[tensor].shape)
        for dim in order[-1:]:
            shape[dim] += -shape[dim] % multiple
        self._strides[tensor] = _strides(shape, order)

    def offset(self, access: Access) -> Expr:
        return dot(access.index, self.strides(access.tensor))

    def flat(self, nest: Nest) -> Nest:
        """With an offset in place of each index."""
        return nest.map_accesses(lambda access: Access(access.tensor, (self.offset(access),)))

    def copy_of(self, tensor: int, cause: Node, order: Sequence[int]) -> int:
        """A new tensor in that order, and after the nodes so far one that fills it."""
        copy = self._like(tensor)
        self._copy(cause, tensor, copy, order)
        return copy

    def part_of(self, tensor: int, sizes: Mapping[int, int]) -> int:
        """A new tensor in the same order, with other sizes for some dimensions."""
        part, whole_one = self._like(tensor), self._graph.tensors[tensor]
        shape = tuple(sizes.get(dim, size) for dim, size in enumerate(whole_one.shape))
        self._graph.tensors[part] = replace(whole_one, shape=shape)
        self._strides[part] = _strides(shape, self.order(tensor))
        return part

    def _place(self, node: Node, order: Sequence[int]) -> None:
        self._strides[node.output] = _strides(self._graph.tensors[node.output].shape, order)
        self._graph.nodes.append(node)

    def _like(self, tensor: int) -> int:
        self._graph.tensors.append(self._graph.tensors[tensor])
        return len(self._graph.tensors) - 1

    def _copy(self, cause: Node, source: int, target: int, order: Sequence[int]) -> None:
        tensor = self._graph.tensors[source]
        index = whole(tensor.shape)
        nest = Nest(axes_of(tensor.shape), Access(target, index), (Access(source, index),))
        self._place(Node(cause.names, (nest,)), order)

    def _with_plain_factors(self, node: Node, channel: int | None) -> Node:
        return replace(node, nests=tuple(self._plain_factors(node, nest, channel) for nest in node.nests))

    def _plain_factors(self, node: Node, nest: Nest, channel: int | None) -> Nest:
        """A reduction reads its factors many times. One whose offset divides, or that varies with the channel and
        is not adjacent along it, is copied first."""
        if nest.reduction is None:
            return nest
        position = None if channel is None else nest.store.index[channel]
        lanes = [axis for axis in nest.axes if position is not None and position.stride(axis.name) == 1][-1:]

        def plain(factor: Access) -> Access:
            if self._graph.is_constant(factor.tensor):
                return factor
            dims = [dim for axis in lanes for dim, index in enumerate(factor.index) if index.uses(axis.name)]
            axes = sorted((axis for axis in nest.all_axes if factor.uses(axis)), key=lambda axis: axis in lanes)
            adjacent = not dims or self.strides(factor.tensor)[dims[-1]] == 1
            if node.windowed:  # It visits elements more than once, so the tensor is copied, and not the visits.
                return factor if adjacent else self._with_last(node, factor, dims[-1])
            if adjacent and self.offset(factor).is_affine:
                return factor
            if (visits := (factor, tuple(axes))) not in self._copies:
                self._graph.origin = node.names[0]
                copy = self._graph.tensor([axis.extent for axis in axes], self._graph.tensors[factor.tensor].dtype)
                source = factor.substitute(dict(zip((axis.name for axis in axes), whole(copy.shape), strict=True)))
                self._place(Node(node.names, (Nest(axes_of(copy.shape), copy.access, (source,)),)), range(copy.rank))
                self._copies[visits] = copy.at(indices(axes))
            return self._copies[visits]

        reduction = replace(nest.reduction, factors=tuple(map(plain, nest.reduction.factors)))
        return nest.with_reduction(reduction)

    def _with_last(self, node: Node, access: Access, dim: int) -> Access:
        """The same element of a copy that has that dimension last."""
        if (key := (access.tensor, dim)) not in self._copies:
            self._copies[key] = Access(self.copy_of(access.tensor, node, _last(dim, len(access.index))), ())
        return Access(self._copies[key].tensor, access.index)

    def _with_adjacent_sources(self, node: Node, order: Sequence[int]) -> Node:
        """A small tensor that a large result would gather from again and again, as in upsampling, is copied first."""
        (nest, *others), tensors = node.nests, self._graph.tensors
        inner = [nest.store.index[dim] for dim in order if tensors[node.output].shape[dim] != 1][-1:]
        lanes = [axis.name for axis in nest.axes for position in inner if position.stride(axis.name) == 1]
        if others or node.in_order or nest.reduction or not lanes or nest.work < _WORTH_A_COPY:
            return node

        def adjacent(access: Access) -> Access:
            dims = [dim for dim, position in enumerate(access.index) if position.uses(lanes[0])]
            small = _REREADS * bound(product(tensors[access.tensor].shape)) <= nest.work
            if not small or self._graph.is_constant(access.tensor) or len(dims) != 1:
                return access
            gathers = access.index[dims[0]].stride(lanes[0]) == 1 and self.strides(access.tensor)[dims[0]] != 1
            return self._with_last(node, access, dims[0]) if gathers else access

        return replace(node, nests=(nest.map_accesses(adjacent),))

    def _order_read(self, node: Node) -> list[int]:
        """The order in which the node's largest nest walks the first tensor that it reads all of."""
        shape = self._graph.tensors[node.output].shape
        candidates = [(n, a) for n in node.nests for a in n.reads() if not self._graph.is_constant(a.tensor)]
        for nest, access in sorted(candidates, key=lambda candidate: -bound(volume(candidate[0].axes))):
            steps = {
                dim: average_stride(self.offset(access), axis, nest.all_axes)
                for dim, position in enumerate(nest.store.index)
                for axis in nest.axes
                if position.uses(axis.name)
            }
            if all(steps.get(dim) for dim, extent in enumerate(shape) if extent != 1):
                return sorted(range(len(shape)), key=lambda dim: -steps.get(dim, 0))
        return list(range(len(shape)))

    def _joined(self, tensor: int, order: list[int]) -> list[int]:
        """Moves each dimension that a reader merges with another to just outside it. The last stays the last."""
        for outer, inner in reversed(self._neighbours.get(tensor, [])):
            if outer != order[-1]:
                order.remove(outer)
                order.insert(order.index(inner), outer)
        return order


def _wanted_neighbours(graph: Graph) -> dict[int, list[tuple[int, int]]]:
    """For each tensor, the (outer, inner) dimensions that its first such reader sees as one."""
    wanted: dict[int, list[tuple[int, int]]] = {}
    for access in (access for node in graph.nodes for nest in node.nests for access in nest.reads()):
        shape = graph.tensors[access.tensor].shape
        split = [dim for dim, position in enumerate(access.index) if position.depth]
        for outer, inner in permutations(split, 2) if access.tensor not in wanted else ():
            if (access.index[outer] * shape[inner] + access.index[inner]).is_affine:
                wanted.setdefault(access.tensor, []).append((outer, inner))
    return wanted


def _strides(shape: Sequence[Dim], order: Sequence[int]) -> Shape:
    strides = dict(zip(order, row_major([shape[dim] for dim in order]), strict=True))
    return tuple(strides.get(dim, 0) for dim in range(len(shape)))


def _last(dim: int, rank: int) -> list[int]:
    return [other for other in range(rank) if other != dim] + [dim]
