"""Chooses the tensors that a 16-bit precision stores in 16 bits: the factors of sums of products, and on a GPU
also the feature maps between one convolution and the next.

Kernels widen what they load and round what they store, so sums and every other operation stay in float32. Inputs
and outputs keep their types, and so does a tensor that a comparison, a rounding or an integer is computed from.
"""

from __future__ import annotations

from dataclasses import replace

from buildtc.graph.jumps import deciding
from buildtc.graph.layout import Layout
from buildtc.graph.primitives import Graph, Node
from buildtc.kernels.axes import in_memory_order
from buildtc.kernels.nest import Access, Apply, Constant, Nest
from buildtc.kernels.spec import Machine

# What activation functions and gates are made of. Exponentials, powers and quotients can leave the range of float16.
_TAME = ("add", "sub", "mul", "fma", "abs", "max", "min", "pick", "sigmoid", "tanh", "erf")


def is_float_product(graph: Graph, nest: Nest) -> bool:
    factors = nest.reduction.factors if nest.reduction else ()
    return len(factors) == 2 and all(graph.tensors[factor.tensor].is_single for factor in factors)


def narrow(graph: Graph, layout: Layout, machine: Machine) -> None:
    """For the tensors that kernels write. Weights are rounded as they are packed."""
    if not (precision := machine.precision):
        return
    exact = graph.output_tensors | {view.access.tensor for view in graph.inputs.values()}
    for node in graph.nodes:
        exact.update(tensor for nest in node.nests for tensor in deciding(nest))
        if node.in_order or not graph.tensors[node.output].is_single:
            exact |= {*node.inputs, node.output}
    copies: dict[int, int] = {}
    rounds_on_loading = False
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        nests = list(node.nests)
        for number, nest in enumerate(nests):
            if node.in_order or node.full_precision or not nest.reduction or not is_float_product(graph, nest):
                continue
            narrowing = machine.narrows(in_memory_order(layout.flat(nest)))
            if not narrowing.activations:
                continue
            rounds_on_loading |= narrowing.on_loading
            for tensor in (factor.tensor for factor in nest.reduction.factors if not graph.is_constant(factor.tensor)):
                if tensor not in copies and not (tensor in exact and narrowing.on_loading):
                    copies[tensor] = layout.copy_of(tensor, node, layout.order(tensor)) if tensor in exact else tensor
                    graph.tensors[copies[tensor]] = replace(graph.tensors[tensor], dtype=precision)
            factors = tuple(Access(copies.get(f.tensor, f.tensor), f.index) for f in nest.reduction.factors)
            nests[number] = nest.with_reduction(replace(nest.reduction, factors=factors))
        graph.nodes.append(replace(node, nests=tuple(nests)))
    if rounds_on_loading:
        _narrow_feature_maps(graph, _feature_maps(graph) - exact, precision)


def _feature_maps(graph: Graph) -> set[int]:
    """The results of convolutions, and what tame formulas make of those alone. A mask that comes in is neither."""
    maps: set[int] = set()
    for node in graph.nodes:
        products = [nest.reduction for nest in node.nests if nest.reduction and is_float_product(graph, nest)]
        factors = {factor.tensor for product in products for factor in product.factors}
        sources = {tensor for tensor in node.inputs if not graph.is_constant(tensor)}
        convolves = node.windowed and bool(products)
        if sources and sources - (factors if convolves else set()) <= maps and _is_tame(graph, node):
            maps.add(node.output)
    return maps


def _narrow_feature_maps(graph: Graph, maps: set[int], precision: str) -> None:
    """Those whose every reader tamely computes what is rounded anyway. What leads to an output is left exact."""
    needed_whole: set[int] = set()
    for node in reversed(graph.nodes):
        if node.output in maps and node.output not in needed_whole:
            graph.tensors[node.output] = replace(graph.tensors[node.output], dtype=precision)
        if graph.tensors[node.output].dtype != precision or not _is_tame(graph, node):
            needed_whole.update(node.inputs)


def _is_tame(graph: Graph, node: Node) -> bool:
    """Whether its values stay about as large as those that it reads."""

    def tame(nest: Nest, step: Apply) -> bool:
        last = nest.steps[step.args[-1]]
        fixed = isinstance(last, Constant) or (isinstance(last, Access) and graph.is_constant(last.tensor))
        return step.op in _TAME or (step.op == "div" and fixed)

    steps = ((nest, step) for nest in node.nests for step in nest.steps if isinstance(step, Apply))
    return not any(nest.row for nest in node.nests) and all(tame(*pair) for pair in steps)
