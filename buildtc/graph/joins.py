"""Lets the kernel that concatenates compute its pieces in place, so that they are never written and copied."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from buildtc.graph.primitives import Graph, Node
from buildtc.kernels.nest import Access, Nest

_MOST_FOLDED = 8  # Into one kernel, which bounds its compile time and its operands.


def fold_joins(graph: Graph, reductions: bool) -> None:
    """Without `reductions`, only elementwise pieces are folded."""
    outputs = graph.output_tensors
    reads = Counter(access.tensor for node in graph.nodes for nest in node.nests for access in nest.reads())
    nodes: dict[int, Node] = {}
    for node in graph.nodes:
        folded = 0
        for number, nest in enumerate(node.nests if len(node.nests) > 1 and not node.in_order else ()):
            piece = _copied(graph, nest)
            if piece not in nodes or reads[piece] > 1 or piece in outputs or folded == _MOST_FOLDED:
                continue
            producer = nodes[piece]
            if _can_fold(graph, producer, node, reductions and node.output not in outputs):
                (inner,) = producer.nests
                place = dict(zip((axis.name for axis in nest.axes), inner.store.index, strict=True))
                nests = (
                    *node.nests[:number],
                    replace(inner, store=nest.store.substitute(place)),
                    *node.nests[number + 1 :],
                )
                channel = node.channel if producer.channel is None else producer.channel
                names = tuple(dict.fromkeys(node.names + producer.names))
                node = Node(names, nests, channel, windowed=node.windowed or producer.windowed)
                folded += 1
                del nodes[piece]
        nodes[node.output] = node
    graph.nodes = list(nodes.values())


def _copied(graph: Graph, nest: Nest) -> int:
    """The tensor that the nest copies whole, or -1."""
    source, shape = nest.steps[0], tuple(axis.extent for axis in nest.axes)
    return (
        source.tensor if len(nest.steps) == 1 and isinstance(source, Access) and graph.is_whole(source, shape) else -1
    )


def _can_fold(graph: Graph, producer: Node, join: Node, reductions: bool) -> bool:
    nest, channel = producer.nests[0], producer.channel
    if len(producer.nests) > 1 or producer.in_order or nest.is_indirect or nest.row:
        return False
    if nest.reduction is None:
        return len(producer.inputs) <= _MOST_FOLDED
    wide = channel is not None and graph.tensors[producer.output].shape[channel] != 1
    return reductions and wide and join.channel in (None, channel)
