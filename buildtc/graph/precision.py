"""Chooses the tensors that a 16-bit precision stores in 16 bits: the factors of sums of products, and no others.

Kernels widen what they load and round what they store, so sums and every other operation stay in float32. Inputs
and outputs keep their types, and so does a tensor that decides an index, a comparison or any other integer.
"""

from __future__ import annotations

from dataclasses import replace

from buildtc.graph.layout import Layout
from buildtc.graph.primitives import Graph
from buildtc.kernels.axes import in_memory_order
from buildtc.kernels.nest import Access, Apply, Nest
from buildtc.kernels.spec import Machine


def is_float_product(graph: Graph, nest: Nest) -> bool:
    factors = nest.reduction.factors if nest.reduction else ()
    return len(factors) == 2 and all(graph.tensors[factor.tensor].is_single for factor in factors)


def narrow(graph: Graph, layout: Layout, machine: Machine) -> None:
    """For the tensors that kernels write. Weights are rounded as they are packed."""
    if not (precision := machine.precision):
        return
    exact = graph.output_tensors | {view.access.tensor for view in graph.inputs.values()}
    for node in graph.nodes:
        if node.in_order or not all(_is_smooth(graph, nest) for nest in node.nests):
            exact |= {*node.inputs, *[node.output] * node.in_order}
    copies: dict[int, int] = {}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        nests = list(node.nests)
        for number, nest in enumerate(nests):
            if node.in_order or node.full_precision or not nest.reduction or not is_float_product(graph, nest):
                continue
            if not machine.narrows(in_memory_order(layout.flat(nest))).activations:
                continue
            for tensor in (factor.tensor for factor in nest.reduction.factors if not graph.is_constant(factor.tensor)):
                if tensor not in copies:
                    copies[tensor] = layout.copy_of(tensor, node) if tensor in exact else tensor
                    graph.tensors[copies[tensor]] = replace(graph.tensors[tensor], dtype=precision)
            factors = tuple(Access(copies.get(f.tensor, f.tensor), f.index) for f in nest.reduction.factors)
            nests[number] = nest.with_reduction(replace(nest.reduction, factors=factors))
        graph.nodes.append(replace(node, nests=tuple(nests)))


def _is_smooth(graph: Graph, nest: Nest) -> bool:
    """Whether it computes in float32 alone, so that a rounded input gives no more than a rounded result."""
    jumps = any(
        s.dtype != "float32" or s.op in ("floor", "ceil", "nearest") for s in nest.steps if isinstance(s, Apply)
    )
    return graph.tensors[nest.store.tensor].is_single and not jumps
