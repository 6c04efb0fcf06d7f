"""Finds the tensors that lead to a jump: a comparison, a rounding or an integer, where any error can become large."""

from __future__ import annotations

from collections.abc import Iterator

from buildtc.artifacts.dtypes import is_float
from buildtc.graph.primitives import Graph
from buildtc.kernels.ir import COMPARISONS
from buildtc.kernels.nest import Along, Apply, Constant, Nest


def before_jumps(graph: Graph) -> set[int]:
    found: set[int] = set()
    for node in reversed(graph.nodes):
        found.update(node.inputs if node.output in found else (t for nest in node.nests for t in deciding(nest)))
    return found


def deciding(nest: Nest) -> Iterator[int]:
    """The tensors that it reads for its own jumps."""
    steps: set[int] = set()
    for number, step in reversed(list(enumerate(nest.steps))):
        if isinstance(step, Apply) and (number in steps or _jumps(nest, step)):
            steps.update(step.args)
        elif isinstance(step, Along) and number in steps:
            steps.add(step.arg)
    return (access.tensor for access in Nest((), nest.store, tuple(nest.steps[n] for n in steps)).reads())


def _jumps(nest: Nest, step: Apply) -> bool:
    if step.op == "pick":  # A clip picks the constant that it compares with. A sign or a threshold picks another.
        left, right, *results = (nest.steps[arg] for arg in step.args)
        return any(isinstance(result, Constant) and result not in (left, right) for result in results)
    return step.op in (*COMPARISONS, "floor", "ceil", "nearest") or (step.op == "cast" and not is_float(step.dtype))
