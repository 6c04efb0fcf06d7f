"""What people ask of a plan and no loader needs: each step's operators and FLOPs, and the ONNX value that it leaves."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from buildtc.artifacts.expressions import Dim, product, to_plain
from buildtc.graph.plan import Plan
from buildtc.graph.primitives import Graph
from buildtc.graph.structure import Structure
from buildtc.graph.views import View
from buildtc.kernels.nest import Access, Along, Apply, Nest, volume

_FLOPS = {"fma": 2, "cast": 0, "from_half": 0, "to_half": 0}  # Every other operation counts as one.


def details(plan: Plan, structure: Structure) -> dict[str, Any]:
    """A `value` has the ONNX name and shape, and the offset of element (i0, i1, ...) in the step's result."""
    op_types = {operation.name: operation.op_type for operation in structure.operations}
    held, steps = _held(plan.graph), []
    for _, step in plan.launches:
        value = None
        if step.node.output in held:
            name, view = held[step.node.output]
            value = {"name": name, "dtype": step.spec.dtypes[0], "shape": list(map(to_plain, view.shape))}
            value["offset"] = to_plain(plan.layout.offset(view.access))
        flops = to_plain(sum(_flops(nest) for node in (*step.node.earlier, step.node) for nest in node.nests))
        steps.append({"op_types": [op_types.get(n, "") for n in step.node.names], "flops": flops, "value": value})
    return {"specs": plan.kernels, "steps": steps}


def _flops(nest: Nest) -> Dim:
    each: Dim = sum(_FLOPS.get(s.op, 1) if isinstance(s, Apply) else isinstance(s, Along) for s in nest.steps)
    if (reduction := nest.reduction) and reduction.mixes:
        each += sum(len(mix.matrix[0]) for mix in reduction.mixes)  # One axis at a time, and half of it zeros.
    elif reduction:
        each += volume(reduction.axes) * len(reduction.factors)
    return volume(nest.axes) * each


def _held(graph: Graph) -> dict[int, tuple[str, View]]:
    """For each tensor, the first ONNX value that sees all of it, or else the first that sees any."""
    held: dict[int, tuple[str, View]] = {}
    for only_all in (True, False):
        for name, view in graph.values.items():
            if not only_all or view.size == product(graph.tensors[view.access.tensor].shape):
                held.setdefault(view.access.tensor, (name, view))
    for node in reversed(graph.nodes):  # What is only copied to another layout is that value already.
        match node.nests:
            case (Nest(store=store, steps=(Access(source, index),)),) if node.output in held and index == store.index:
                name, view = held[node.output]
                if graph.tensors[source].shape == graph.tensors[node.output].shape:
                    held.setdefault(source, (name, replace(view, access=Access(source, view.access.index))))
    return held
