"""The geometry of a chain: which rows of each member one band needs, and the nests that compute just those.

A chain's last result is cut along some of its dimensions. Going back through the members, each band then needs a
window of rows of every result before. Those results exist only as that window, in a thread's scratch memory. Where
the windows of neighbouring bands overlap, the memory is a ring, and a band computes only the rows that are new.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from buildtc.artifacts.expressions import Dim, Expr, as_dim, as_expr, ceil_div, symbol
from buildtc.graph.layout import Layout
from buildtc.graph.primitives import Graph, Node
from buildtc.kernels.nest import Access, Axis, Nest
from buildtc.kernels.spec import TURN, Turns

_ANY_NUMBER = 2**31


class Rows(NamedTuple):
    """Those of one dimension that a nest writes."""

    first: int
    extent: Dim
    granule: int  # It can be cut only after this many.


class Reach(NamedTuple):
    """Rows `granule * t + phase` and the rest of that granule read rows `stride * t + low` to `+ high` of `dim`."""

    dim: int
    granule: int
    phase: int
    stride: int
    low: int
    high: int


class Window(NamedTuple):
    """Band `b` needs `span` rows of `dim`, from `step * b + first`. Some may lie outside the tensor."""

    dim: int
    step: int
    first: int
    span: int

    def through(self, reach: Reach) -> Window | None:
        """The window of the source."""
        if any(rows % reach.granule for rows in (self.step, self.first - reach.phase, self.span)):
            return None
        step, first, span = (rows // reach.granule for rows in (self.step, self.first - reach.phase, self.span))
        span = reach.stride * (span - 1) + reach.high - reach.low + 1
        return Window(reach.dim, reach.stride * step, reach.stride * first + reach.low, max(span, reach.stride * step))

    def unit(self, rows: Rows) -> int:
        """How many rows one run of a nest computes, or 0 if the window would cut its granules."""
        unit = gcd(self.step, self.span, self.first - rows.first)
        if not isinstance(rows.extent, int):
            unit = gcd(unit, rows.extent.constant, *(factor for _, factor in rows.extent.terms))
        elif unit < self.span:
            unit = gcd(unit, rows.extent)
        return 0 if unit % rows.granule else unit


class Piece(NamedTuple):
    """A nest for some rows of one member. The bands' axes and TURN are free in it."""

    member: Node
    nest: Nest
    turns: Turns | None = None


class Banding(NamedTuple):
    axes: tuple[Axis, ...]  # One for each cut.
    pieces: list[Piece]
    scratch: list[int]  # The tensors that stand for the members' windows.


def _axis_of(nest: Nest, dim: int) -> Axis | None:
    return next((axis for axis in nest.axes if nest.store.index[dim].uses(axis.name)), None)


def rows_of(nest: Nest, dim: int) -> Rows | None:
    """None if it cannot be cut along that dimension."""
    axis = _axis_of(nest, dim)
    first = nest.store.index[dim] - (axis.index if axis else 0)
    if first.terms or axis is None:
        return None if first.terms else Rows(first.constant, 1, 1)
    if axis == nest.row or sum(position.uses(axis.name) for position in nest.store.index) > 1:
        return None
    mixes = nest.reduction.mixes if nest.reduction else ()
    return Rows(first.constant, axis.extent, next((len(m.matrix) for m in mixes if m.row.uses(axis.name)), 1))


def reach_of(node: Node, dim: int, source: int) -> Reach | None:
    """None unless the node's rows walk evenly along one dimension of the source."""
    found = []
    for nest in node.nests:
        rows, axis = rows_of(nest, dim), _axis_of(nest, dim)
        for access in (access for access in nest.reads() if access.tensor == source):
            if not rows or not axis:
                return None
            phase, number = rows.first % rows.granule, symbol("granule", _ANY_NUMBER)
            row = number * rows.granule + symbol("within", rows.granule) + phase - rows.first
            index = access.substitute({axis.name: row}).index
            moving = [(d, position) for d, position in enumerate(index) if position.uses("granule")]
            stride = moving[0][1].stride("granule") if len(moving) == 1 else None
            if not isinstance(stride, int) or stride < 1 or not (rest := moving[0][1] - number * stride).is_static:
                return None
            found.append(Reach(moving[0][0], rows.granule, phase, stride, rest.low, rest.high))
    if len({reach[:4] for reach in found}) != 1:
        return None
    return found[0]._replace(low=min(reach.low for reach in found), high=max(reach.high for reach in found))


def last_window(all_rows: Sequence[Rows], dim: int, step: int) -> Window:
    """Of the chain's own result. It starts early if that keeps a granule whole."""
    coarsest = max(all_rows, key=lambda rows: rows.granule)
    return Window(dim, step, -(-coarsest.first % coarsest.granule), step)


def band(graph: Graph, layout: Layout, node: Node) -> Banding:
    """For a node whose cuts are known to be possible. Every cut but the last is into single rows."""
    members = [*node.earlier, node]
    windows = [[last_window([r for nest in node.nests if (r := rows_of(nest, d))], d, step) for d, step in node.cuts]]
    for reader, source in zip(members[:0:-1], members[-2::-1], strict=True):
        reaches = [(window, reach_of(reader, window.dim, source.output)) for window in windows[0]]
        windows.insert(0, [inner for window, reach in reaches if reach and (inner := window.through(reach))])
    shape = graph.tensors[node.output].shape
    axes = tuple(Axis(f"band{n}", ceil_div(shape[w.dim] - w.first, w.step)) for n, w in enumerate(windows[-1]))

    rings: dict[int, tuple[int, dict[int, int]]] = {}
    for member, own in zip(node.earlier, windows, strict=False):
        spans = {window.dim: window.span for window in own}
        rings[member.output] = layout.part_of(member.output, spans), spans

    def in_ring(access: Access) -> Access:
        tensor, spans = rings.get(access.tensor, (access.tensor, {}))
        return Access(tensor, tuple(i % spans[d] if d in spans else i for d, i in enumerate(access.index)))

    pieces = []
    for member, own in zip(members, windows, strict=True):
        for nest in member.nests:
            for window, axis in zip(own[:-1], axes, strict=False):
                nest = _restricted(nest, window.dim, axis.index, 1)
            for part, turns in _in_turns(nest, own[-1], axes[-1].index):
                pieces.append(Piece(member, part.map_accesses(in_ring), turns))
    return Banding(axes, pieces, [tensor for tensor, _ in rings.values()])


def _in_turns(nest: Nest, window: Window, number: Expr) -> Iterator[tuple[Nest, Turns]]:
    rows = rows_of(nest, window.dim)
    assert rows
    unit = window.unit(rows)
    first = (number * window.step + window.first - rows.first) // unit
    whole, left_over = as_dim(rows.extent // unit), int(rows.extent % unit)
    if whole != 0:
        turns = Turns(first, window.span // unit, window.step // unit, whole)
        yield _restricted(nest, window.dim, symbol(TURN, whole) * unit, unit), turns
    if left_over:
        yield _restricted(nest, window.dim, as_expr(whole * unit), left_over), Turns(first - whole, 1, 1, 1)


def _restricted(nest: Nest, dim: int, start: Expr, count: int) -> Nest:
    """To `count` of its own rows of a dimension."""
    axis = _axis_of(nest, dim)
    if axis is None:
        return nest
    part = Axis(axis.name, count)
    axes = tuple(part if other == axis else other for other in nest.axes)
    return replace(nest.substitute({axis.name: start + part.index}), axes=axes)
