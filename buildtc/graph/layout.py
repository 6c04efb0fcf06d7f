"""Chooses the order of each tensor's dimensions in memory.

Convolutions and poolings write channels last, so that a vector holds adjacent channels. Other nodes follow
the order of what they read. Inputs and outputs keep the file's row-major order, at the cost of a copy where
a kernel needs another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildtc.artifacts.expressions import ZERO, Expr, as_expr, dot
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.views import row_major, whole
from buildtc.kernels.nest import Access, Nest, axes_of, volume


class Layout:
    """Making one adds the copies that it needs to the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._strides: dict[int, tuple[int, ...]] = {}
        self._copies: dict[tuple[int, int], int] = {}
        outputs = set(graph.outputs.values())
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            shape, channel = graph.tensors[node.output].shape, node.channel
            if channel is None or shape[channel] == 1:
                order = list(range(len(shape))) if node.output in outputs else self._order_read(node)
                self._place(node, order)
                continue
            node, order = self._with_adjacent_factors(node), _last(channel, len(shape))
            if node.output in outputs and row_major(shape)[channel] > 1:
                (nest,) = node.nests
                inner = self._like(node.output)
                self._place(replace(node, nests=(replace(nest, store=Access(inner, nest.store.index)),)), order)
                self._copy(node, inner, node.output, range(len(shape)))
            else:
                self._place(node, order)

    def strides(self, tensor: int) -> tuple[int, ...]:
        """In elements."""
        if tensor not in self._strides:
            self._strides[tensor] = row_major(self._graph.tensors[tensor].shape)
        return self._strides[tensor]

    def order(self, tensor: int) -> list[int]:
        """The dimensions of more than one element, outermost first."""
        dims = [dim for dim, extent in enumerate(self._graph.tensors[tensor].shape) if extent > 1]
        return sorted(dims, key=lambda dim: -self.strides(tensor)[dim])

    def pad(self, tensor: int, multiple: int) -> None:
        """Leave room after the innermost dimension, up to a multiple of elements."""
        order, shape = self.order(tensor), list(self._graph.tensors[tensor].shape)
        for dim in order[-1:]:
            shape[dim] += -shape[dim] % multiple
        self._strides[tensor] = _strides(shape, order)

    def offset(self, access: Access) -> Expr:
        return dot(access.index, self.strides(access.tensor))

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

    def _with_adjacent_factors(self, node: Node) -> Node:
        """Where a factor varies with the channel, read it from a tensor that has that dimension last."""
        (nest,) = node.nests
        assert nest.reduction and node.channel is not None
        channel = [axis for axis in nest.axes if nest.store.index[node.channel].stride(axis.name) == 1][-1]

        def adjacent(factor: Access) -> Access:
            dims = [dim for dim, position in enumerate(factor.index) if position.uses(channel.name)]
            if not dims or self._graph.is_constant(factor.tensor) or self.strides(factor.tensor)[dims[-1]] == 1:
                return factor
            key = (factor.tensor, dims[-1])
            if key not in self._copies:
                self._copies[key] = self._like(factor.tensor)
                self._copy(node, factor.tensor, self._copies[key], _last(dims[-1], len(factor.index)))
            return Access(self._copies[key], factor.index)

        reduction = replace(nest.reduction, factors=tuple(map(adjacent, nest.reduction.factors)))
        return replace(node, nests=(nest.with_reduction(reduction),))

    def _order_read(self, node: Node) -> list[int]:
        """The order in which the node's largest nest walks the first tensor that it reads all of."""
        shape = self._graph.tensors[node.output].shape
        candidates = [(nest, a) for nest in node.nests for a in nest.reads() if not self._graph.is_constant(a.tensor)]
        for nest, access in sorted(candidates, key=lambda candidate: -volume(candidate[0].axes)):
            steps = self._average_steps(nest, access)
            if all(steps.get(dim) for dim, extent in enumerate(shape) if extent > 1):
                return sorted(range(len(shape)), key=lambda dim: -steps.get(dim, 0))
        return list(range(len(shape)))

    def _average_steps(self, nest: Nest, access: Access) -> dict[int, float]:
        """For each dimension of the result, how far the access moves per element."""
        offset = self.offset(access)
        origin = {axis.name: ZERO for axis in nest.axes + (nest.reduction.axes if nest.reduction else ())}
        start = offset.substitute(origin).constant
        steps = {}
        for dim, position in enumerate(nest.store.index):
            for axis in nest.axes:
                if position.uses(axis.name):
                    end = offset.substitute(origin | {axis.name: as_expr(axis.extent - 1)}).constant
                    steps[dim] = abs(end - start) / (axis.extent - 1)
        return steps


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides = dict(zip(order, row_major([shape[dim] for dim in order]), strict=True))
    return tuple(strides.get(dim, 0) for dim in range(len(shape)))


def _last(dim: int, rank: int) -> list[int]:
    return [other for other in range(rank) if other != dim] + [dim]
