"""Sums a reduction that has mixes, one axis at a time. The points of a tile share the sums along the way."""

from __future__ import annotations

from collections.abc import Sequence

from buildtc.artifacts.expressions import Expr, as_expr
from buildtc.kernels import vectors
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import Var
from buildtc.kernels.nest import Reduction
from buildtc.kernels.tile import Point


def transformed(ir: Builder, reduction: Reduction, lanes: int, points: Sequence[Point]) -> list[Var]:
    """Each point's total, without the initial value. Its rows of the matrices must be constants."""
    (factor,) = reduction.factors
    names = [next(axis.name for axis in reduction.axes if mix.column.uses(axis.name)) for mix in reduction.mixes]
    known: dict[tuple[Expr, int, tuple[int, ...]], Var] = {}

    def total(offset: Expr, active: int, rows: tuple[int, ...], depth: int) -> Var:
        """Over the axes of the mixes from `depth` on, by those rows."""
        key = (offset, active, rows[depth:])
        if key in known:
            return known[key]
        if depth == len(rows):
            known[key] = vectors.load(ir, factor.tensor, offset, lanes, active, 0.0)
        else:
            columns = [(c, n) for n, c in enumerate(reduction.mixes[depth].matrix[rows[depth]]) if c]
            offsets = [(c, offset.substitute({names[depth]: as_expr(n)})) for c, n in columns]
            known[key] = _combination(ir, [(c, total(inner, active, rows, depth + 1)) for c, inner in offsets])
        return known[key]

    def at(point: Point) -> tuple[Expr, int, tuple[int, ...]]:
        rows = tuple(int(mix.row.substitute(point.place)) for mix in reduction.mixes)
        return factor.offset.substitute(point.place), point.active, rows

    # All the inner sums of one line first: its loads are then dropped before the next line's are made.
    places = list(map(at, points))
    for column in range(len(reduction.mixes[0].matrix[0])):
        for offset, active, rows in places:
            if reduction.mixes[0].matrix[rows[0]][column]:
                total(offset.substitute({names[0]: as_expr(column)}), active, rows, 1)
    return [total(*place, 0) for place in places]


def _combination(ir: Builder, terms: list[tuple[float, Var]]) -> Var:
    (coefficient, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if coefficient == 1 else ir.compute("mul", total, coefficient)
    for coefficient, value in others:
        if abs(coefficient) == 1:
            total = ir.compute("add" if coefficient > 0 else "sub", total, value)
        else:
            total = ir.compute("fma", value, coefficient, total)
    return total
