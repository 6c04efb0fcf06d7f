"""Det, by Gaussian elimination with the largest pivot of each column."""

from __future__ import annotations

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import ZERO, same
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.reduction import reduced
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View

_LARGEST = 64  # Each row costs kernels of its own.


def _pivot_rows(graph: Graph, x: View) -> View:
    """The first row with the largest first element, or row 0 if one is NaN."""
    sizes = graph.apply("abs", x.sliced(x.rank - 1, 0, 1))
    f = Formula(sizes.shape)
    smaller = f.apply("less", f.read(sizes), f.read(reduced(graph, "max", sizes, [x.rank - 2])))
    rows = graph.compute(f, f.apply("select", smaller, _LARGEST, f.position(f.index[-2])))
    return reduced(graph, "min", rows, [x.rank - 2]).reshaped(x.shape[:-2])


@operator("Det")
def det(call: Call) -> View:
    graph, x = call.graph, call.input()
    call.require(is_float(x.dtype) and x.rank >= 2 and same(*x.shape[-2:]), "the input must be square float matrices")
    call.require(int(x.shape[-1]) <= _LARGEST, f"a matrix may have {_LARGEST} rows at most")
    batch = x.shape[:-2]
    total = graph.literal(1, x.dtype).broadcast(batch)
    for size in range(int(x.shape[-1]), 0, -1):
        rows, f = _pivot_rows(graph, x), Formula(batch)
        chosen = f.read(rows)
        value = f.apply("mul", f.read(total), f.read(x, [*f.index, f.index_from(chosen, size, False), ZERO]))
        total = graph.compute(f, f.apply("select", f.apply("equal", chosen, 0), value, f.apply("sub", 0, value)))

        f = Formula([*batch, size - 1, size - 1])
        *outer, row, column = f.index
        chosen, place = f.read(rows, outer), f.position(row + 1)
        top = f.index_from(chosen, size, False)
        ours = f.index_from(f.apply("select", f.apply("equal", place, chosen), 0, place), size, False)
        pivot = f.read(x, [*outer, top, ZERO])
        factor = f.apply(
            "select", f.apply("equal", pivot, 0), 0, f.apply("div", f.read(x, [*outer, ours, ZERO]), pivot)
        )
        taken = f.apply("mul", factor, f.read(x, [*outer, top, column + 1]))
        x = graph.compute(f, f.apply("sub", f.read(x, [*outer, ours, column + 1]), taken))
    return total
