"""Folds batch normalisation into the weights of the contraction before it, as steps of the weight recipe."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from buildtc.graph.primitives import Graph, Node
from buildtc.graph.views import View, is_fixed, whole
from buildtc.kernels.nest import Access, Apply, Nest, indices


def fold_scales(graph: Graph) -> None:
    """`(sum(x * w) + b) * scale + shift` becomes `sum(x * (w * scale)) + (b * scale + shift)`."""
    uses = Counter([*graph.output_tensors, *(tensor for node in graph.nodes for tensor in node.inputs)])
    nodes: dict[int, Node] = {}
    for node in graph.nodes:
        nodes[node.output] = node
        match node.nests[0].steps:
            case (Access() as x, Access() as scale, Access() as shift, Apply("fma", (0, 1, 2), "float32")):
                shape = graph.tensors[node.output].shape
                if x.tensor in nodes and uses[x.tensor] == 1 and graph.is_whole(x, shape):
                    producer = nodes[x.tensor]
                    graph.origin = producer.names[0]
                    scale_view, shift_view = (View(shape, "float32", access) for access in (scale, shift))
                    if nest := _folded(graph, producer.nests[0], scale_view, shift_view):
                        nest = replace(nest, store=Access(node.output, nest.store.index))
                        nodes[node.output] = replace(producer, names=producer.names + node.names, nests=(nest,))
                        del nodes[x.tensor]
    graph.nodes = list(nodes.values())


def _folded(graph: Graph, nest: Nest, scale_view: View, shift_view: View) -> Nest | None:
    reduction = nest.reduction
    if not reduction or len(reduction.factors) != 2:
        return None
    data, weights = reduction.factors
    scale, shift = scale_view.at(nest.store.index), shift_view.at(nest.store.index)
    terms = [scale, shift, *([reduction.initial] if reduction.initial else [])]
    if not all(graph.is_constant(access.tensor) for access in (weights, *terms)):
        return None
    if any(term.uses(axis) and not weights.uses(axis) for term in terms for axis in nest.axes):
        return None
    if not is_fixed([axis.extent for axis in nest.all_axes if weights.uses(axis)]):
        return None

    def derive(op: str, *args: Access) -> Access:
        """A new constant, with a dimension for each axis that the arguments vary along."""
        axes = [axis for axis in nest.axes + reduction.axes if any(arg.uses(axis) for arg in args)]
        shape = tuple(axis.extent for axis in axes)
        renamed = dict(zip((axis.name for axis in axes), whole(shape), strict=True))
        return graph.apply(op, *(View(shape, "float32", arg.substitute(renamed)) for arg in args)).at(indices(axes))

    initial = derive("fma", reduction.initial, scale, shift) if reduction.initial else shift
    return nest.with_reduction(replace(reduction, factors=(data, derive("mul", weights, scale)), initial=initial))
