"""The outputs that one thread holds in registers: reduce into them, apply the fused formula, store them.

The same code serves every primitive, vector width and back end. Points of a tile that read the same elements
share one load, and that alone makes a contraction an outer product and a window slide.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from buildtc.artifacts.expressions import Expr
from buildtc.kernels import scalar, vectors
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import Var
from buildtc.kernels.nest import Access, Along, Apply, Constant, Guard, Index, Nest, Position, Reduction, Step

Place = Mapping[str, Expr]  # A value for each axis.

_INTERLEAVED = 4  # Points whose formulas are evaluated side by side.


class Point(NamedTuple):
    """One vector of outputs."""

    place: Place
    active: int


class _Term(NamedTuple):
    """One product, and the number of the point whose total it goes into."""

    offsets: list[Expr]
    point: int


def is_long(step: Step) -> bool:
    return isinstance(step, Apply) and scalar.is_function(step.op)


class Tile:
    def __init__(self, ir: Builder, nest: Nest, lanes: int, points: Sequence[Point]) -> None:
        self._ir, self._nest, self._lanes, self._points = ir, nest, lanes, points
        self._loaded: dict[tuple[int, Expr, int], Var] = {}
        self._names: dict[Expr, list[str]] = {}
        self._offsets: dict[tuple[Expr, ...], Expr] = {}

    def start(self, reduction: Reduction) -> list[Var]:
        """A total for each point, holding the initial value."""
        if initial := reduction.initial:
            return [self._ir.compute("copy", self._read(initial, point)) for point in self._points]
        return [self.empty(reduction, self._lanes) for _ in self._points]

    def empty(self, reduction: Reduction, lanes: int) -> Var:
        """A total of no terms."""
        dtype = self._ir.dtypes[reduction.factors[0].tensor]
        return self._ir.constant(scalar.identity(reduction.combine, dtype), lanes, dtype)

    def accumulate(self, reduction: Reduction, totals: Sequence[Var], taps: Sequence[Place], across: int = 0) -> None:
        """Add the given taps to every total. Terms with the same open guards share one branch.

        `across` is the number of active lanes when they run along a reduced axis, and not along the points'.
        """
        branches: dict[tuple[Guard, ...], list[_Term]] = {}
        tapped: dict[tuple[Expr, int], Expr] = {}
        for number, point in enumerate(self._points):
            offsets = [self._at(factor.offset, point) for factor in reduction.factors]
            guards = [guard.substitute(point.place) for guard in reduction.guards]
            guards = [guard for guard in guards if not guard.always]
            for position, tap in enumerate(taps):
                tests = [guard.substitute(tap) for guard in guards]
                if not any(test.never for test in tests):
                    for offset in offsets:
                        if (offset, position) not in tapped:
                            tapped[offset, position] = offset.substitute(tap)
                    term = _Term([tapped[offset, position] for offset in offsets], number)
                    branches.setdefault(tuple(test for test in tests if not test.always), []).append(term)
        identity = scalar.identity(reduction.combine, totals[0].dtype)
        for open_guards, terms in branches.items():
            self._loaded = {}
            with self._ir.when(*open_guards):
                # In the order of the first factor, each of its values is loaded, used up and dropped.
                for offsets, number in sorted(terms, key=lambda term: term.offsets[0].constant):
                    total, point = totals[number], self._points[number]
                    factors = [
                        self._load(factor.tensor, offset, total.lanes, across or self._active(offset, point), identity)
                        for factor, offset in zip(reduction.factors, offsets, strict=True)
                    ]
                    self._ir.update(total, "fma" if len(factors) == 2 else reduction.combine, *factors, total)
        self._loaded = {}

    def accumulate_pairs(
        self, reduction: Reduction, totals: Sequence[Var], first: Place, other: Place, alone: bool = False
    ) -> None:
        """Add two neighbouring taps of a product of bfloat16s that has no guards, or the first `alone`."""
        loaded: dict[tuple[int, Expr, int], Var] = {}
        taps = [(f.tensor, f.offset.substitute(first), f.offset.substitute(other)) for f in reduction.factors]
        for total, point in zip(totals, self._points, strict=True):
            factors = []
            for tensor, one, neighbour in taps:
                offset = self._at(one, point)
                key = tensor, offset, self._active(offset, point)
                if key not in loaded:
                    load = vectors.load_single if alone else vectors.load_pairs
                    loaded[key] = load(self._ir, tensor, offset, self._at(neighbour, point), self._lanes, key[-1])
                factors.append(loaded[key])
            self._ir.update(total, "dot", *factors, total)

    def finish_partial(self, reduction: Reduction, totals: Sequence[Var]) -> None:
        """For totals that did not come from `start`, and so still lack the initial value."""
        if initial := reduction.initial:
            pairs = zip(totals, self._points, strict=True)
            totals = [self._ir.compute(reduction.combine, total, self._read(initial, point)) for total, point in pairs]
        self.finish(totals)

    def finish(self, totals: Sequence[Var]) -> None:
        # Column by column, so that few of the values shared down a column are live at once.
        column = self._nest.axes[-1].name
        numbers = sorted(range(len(self._points)), key=lambda number: self._points[number].place[column].constant)
        together = _INTERLEAVED if any(map(is_long, self._nest.steps)) else 1
        for start in range(0, len(numbers), together):
            group = numbers[start : start + together]
            self._finish([self._points[n] for n in group], [totals[n] for n in group] if totals else [])

    def _finish(self, points: list[Point], totals: list[Var]) -> None:
        ir, steps = self._ir, self._nest.steps
        values: list[list[Var]] = [[] for _ in points]  # Of each step so far, at each point.
        for step in steps:
            assert not isinstance(step, Along)
            if isinstance(step, Index):
                results = [scalar.in_range(ir, earlier[step.arg], step.size, step.checked) for earlier in values]
                for number, (place, active) in enumerate(points):
                    points[number] = Point({**place, step.name: ir.to_index(results[number], step.size)}, active)
            elif isinstance(step, Reduction):
                results = totals
            else:
                tasks = [partial(self.value, step, *pair) for pair in zip(values, points, strict=True)]
                results = ir.interleave(tasks) if isinstance(step, Apply) else [task() for task in tasks]
            for earlier, result in zip(values, results, strict=True):
                earlier.append(result)
        for earlier, point in zip(values, points, strict=True):
            store = self._nest.store.substitute(point.place)
            vectors.store(ir, store.tensor, store.offset, earlier[-1], point.active)

    def value(
        self, step: Access | Apply | Constant | Position, earlier: Sequence[Var] | Mapping[int, Var], point: Point
    ) -> Var:
        if isinstance(step, Access):
            return self._read(step, point)
        if isinstance(step, Apply):
            return scalar.apply(self._ir, step.op, [earlier[arg] for arg in step.args], step.dtype)
        if isinstance(step, Position):
            return vectors.position(self._ir, step.value.substitute(point.place), self._lanes, point.active)
        return self._ir.constant(step.value, self._lanes, step.dtype)

    def _at(self, offset: Expr, point: Point) -> Expr:
        """Worked out once for all the points of a row or a column, if it is the same along that."""
        if offset not in self._names:
            self._names[offset] = [name for name in point.place if offset.uses(name)]
        key = (offset, *[point.place[name] for name in self._names[offset]])
        if key not in self._offsets:
            self._offsets[key] = offset.substitute(point.place)
        return self._offsets[key]

    def _active(self, offset: Expr, point: Point) -> int:
        """One broadcast serves whole and partial vectors alike."""
        return point.active if offset.uses(vectors.LANE) else self._lanes

    def _read(self, access: Access, point: Point) -> Var:
        offset = self._at(access.offset, point)
        return self._load(access.tensor, offset, self._lanes, self._active(offset, point), 0.0)

    def _load(self, operand: int, offset: Expr, lanes: int, active: int, fill: float) -> Var:
        key = (operand, offset, active)
        if key not in self._loaded:
            self._loaded[key] = vectors.load(self._ir, operand, offset, lanes, active, fill)
        return self._loaded[key]
