"""Joins a CPU's kernels into chains that run depth first, a band at a time, where that saves time by an estimate.

A node can join the only node that reads it. An expansion, a depthwise convolution and a projection so become one
kernel, and so do the three parts of attention, and those of a Winograd convolution.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

from buildtc.artifacts.cpu_abi import SCRATCH_BYTES
from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import Dim, bound
from buildtc.graph.bands import Reach, Rows, Window, last_window, reach_of, rows_of
from buildtc.graph.layout import Layout
from buildtc.graph.memory import aligned
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.views import Shape
from buildtc.kernels.cpu import Cpu
from buildtc.kernels.cpu_costs import Stage, nest_cycles, saved_by_chain

_MOST_MEMBERS = 5
_MOST_NESTS = 16  # In one kernel, which bounds its compile time.
_MOST_ROWS = 128  # In a band.
_SMALL_CALL = 8  # Times smaller than the bound.

_Cuts = tuple[tuple[int, int], ...]


class _Read(NamedTuple):
    """A tensor from outside the chain."""

    bytes: int
    dims: frozenset[int]  # Those of the reader's result that it varies with.


class _Member(NamedTuple):
    """All that the choice depends on, so that equal layers are weighed once."""

    shape: Shape
    item_bytes: int
    order: tuple[int, ...]  # Of its dimensions in memory.
    rows: tuple[tuple[Rows, ...] | None, ...]  # For each dimension, of each nest. None where it cannot be cut.
    reaches: tuple[Reach | None, ...]  # For each dimension, into the member before.
    cycles: float
    sharing: frozenset[int]  # If it has weights, the dimensions whose rows share them.
    is_window: bool  # As a depthwise convolution is.
    reads: tuple[_Read, ...]
    source: _Read | None  # What it reads from outside as well, if it starts the chain.

    @property
    def innermost(self) -> int:
        return self.order[-1] if self.order else -1


def chain(graph: Graph, layout: Layout, cpu: Cpu) -> None:
    sources = _sources(graph)
    nodes, continued = {node.output: node for node in graph.nodes}, set(sources.values())
    for end in [tensor for tensor in sources if tensor not in continued]:
        path = [end]
        while path[-1] in sources:
            path.append(sources[path[-1]])
        path.reverse()
        members = [_member(graph, layout, cpu, nodes[tensor], sources.get(tensor)) for tensor in path]
        for first, last, cuts in _best_chains(members, cpu):
            earlier, node = tuple(nodes.pop(tensor) for tensor in path[first:last]), nodes[path[last]]
            names = tuple(dict.fromkeys(name for member in (*earlier, node) for name in member.names))
            nodes[node.output] = replace(node, names=names, earlier=earlier, cuts=cuts)
    graph.nodes = list(nodes.values())


def _sources(graph: Graph) -> dict[int, int]:
    """For each result, the one that could go before it in a chain: a first factor, or else the largest."""
    readers = Counter([*graph.output_tensors, *(tensor for node in graph.nodes for tensor in node.inputs)])
    able = [node for node in graph.nodes if not node.in_order and not any(nest.is_indirect for nest in node.nests)]
    private, sources = {node.output for node in able if readers[node.output] == 1} - graph.output_tensors, {}
    for node in able:
        factors = [nest.reduction.factors[0].tensor for nest in node.nests if nest.reduction]
        if candidates := [tensor for tensor in factors or node.inputs if tensor in private]:
            sources[node.output] = max(candidates, key=lambda tensor: graph.tensors[tensor].bytes)
    return sources


def _member(graph: Graph, layout: Layout, cpu: Cpu, node: Node, source: int | None) -> _Member:
    tensor, main = graph.tensors[node.output], max(node.nests, key=lambda nest: nest.work)
    rows: list[tuple[Rows, ...] | None] = []
    for dim, extent in enumerate(tensor.shape):
        each = [found for nest in node.nests if extent != 1 and (found := rows_of(nest, dim))]
        rows.append(tuple(each) if len(each) == len(node.nests) else None)
    reaches = tuple(reach_of(node, d, source) if each and source is not None else None for d, each in enumerate(rows))

    dims = {axis: {d for d, position in enumerate(main.store.index) if position.uses(axis.name)} for axis in main.axes}
    reads = {
        access.tensor: _Read(
            graph.tensors[access.tensor].bytes, frozenset(d for axis in dims if access.uses(axis) for d in dims[axis])
        )
        for access in main.reads()
    }
    order, factors = tuple(layout.order(node.output)), main.reduction.factors if main.reduction else ()
    sharing = frozenset(range(len(rows))) - reads[factors[1].tensor].dims if len(factors) == 2 else frozenset()
    is_window = bool(factors) and not reads[factors[0].tensor].dims.isdisjoint(order[-1:])
    cycles, item_bytes = sum(nest_cycles(cpu, nest) for nest in node.nests), ITEM_BYTES[tensor.dtype]
    own = reads.pop(source, None) if source is not None else None
    return _Member(
        tensor.shape, item_bytes, order, tuple(rows), reaches, cycles, sharing, is_window, tuple(reads.values()), own
    )


def _best_chains(members: Sequence[_Member], cpu: Cpu) -> Iterator[tuple[int, int, _Cuts]]:
    """The first and last member and the cuts of each chain, in the division of a path that saves most."""
    best: list[tuple[float, int, _Cuts]] = [(0.0, 0, ())]  # For the members up to each: the last chain's start too.
    for end in range(1, len(members) + 1):
        savings = _savings(tuple(members[max(0, end - _MOST_MEMBERS) : end]), cpu)
        options = [(best[end - length][0] + saved, end - length, cuts) for length, (saved, cuts) in savings.items()]
        best.append(max([(best[-1][0], end - 1, ()), *options], key=lambda option: option[0]))
    end = len(members)
    while end:
        _, first, cuts = best[end]
        yield from [(first, end - 1, cuts)] * bool(cuts)
        end = first


@cache
def _savings(members: tuple[_Member, ...], cpu: Cpu) -> dict[int, tuple[float, _Cuts]]:
    """For each length of a chain that ends with the last member: the most cycles saved, and by which cuts."""
    last = members[-1]
    best: dict[int, tuple[float, _Cuts]] = {}
    # Along an outer cut, as a batch or attention's heads, every member must simply have the same single rows.
    plain = {dim: _windows(members, dim, 1) for dim in range(len(last.shape)) if dim != last.innermost}
    for dim, extent in enumerate(last.shape):
        if len(last.order) > 2 and dim == last.order[-2] > last.order[-3] > last.innermost:
            continue  # An image's rows serve better than its columns.
        for step in _steps(bound(extent), cpu.lanes if dim == last.innermost else 1):
            windows = _windows(members, dim, step)
            for length in range(2, len(windows) + 1):
                outer = [each for d, each in plain.items() if d < dim and _is_outer(members, each, windows[:length])]
                saved = _saved(members[-length:], [each[:length][::-1] for each in (*outer, windows)], cpu)
                if saved > best.get(length, (0.0,))[0]:
                    best[length] = saved, tuple((each[0].dim, each[0].step) for each in (*outer, windows))
    return best


def _steps(extent: int, unit: int) -> list[int]:
    """The sizes of bands to try: those that divide the extent, and some that leave the last band a little short."""
    most = min(extent // 2, _MOST_ROWS)
    even = [step for step in range(unit, most + 1, unit) if extent % step == 0]
    return sorted({*even, *(step for count in (4, 8) if (step := -(-extent // (count * unit)) * unit) <= most)})


def _windows(members: Sequence[_Member], dim: int, step: int) -> list[Window]:
    """From the last member back, as far as that cut is possible."""
    windows: list[Window] = []
    window = last_window(rows, dim, step) if (rows := members[-1].rows[dim]) else None
    for member in reversed(members):
        if not window or not (rows := member.rows[window.dim]) or not all(map(window.unit, rows)):
            break
        if window.dim == member.innermost and any(window.unit(each) < window.span for each in rows):
            break  # Vectors run along it.
        windows.append(window)
        window = window.through(reach) if (reach := member.reaches[window.dim]) else None
    return windows


def _is_outer(members: Sequence[_Member], outer: Sequence[Window], inner: Sequence[Window]) -> bool:
    extent = members[-1].shape[outer[0].dim] if outer else 0
    return len(outer) >= len(inner) and all(
        window[1:] == (1, 0, 1)
        and window.dim not in (other.dim, member.innermost)
        and set(member.rows[window.dim] or ()) == {Rows(0, extent, 1)}
        for member, window, other in zip(reversed(members), outer, inner, strict=False)
    )


def _saved(members: Sequence[_Member], cuts: Sequence[Sequence[Window]], cpu: Cpu) -> float:
    """`cuts` has, for each cut, the window of each member."""
    counts = [_count(members[-1].shape[each[-1].dim], each[-1]) for each in cuts]
    stages, nests = [], 0
    for number, (member, windows) in enumerate(zip(members, zip(*cuts, strict=True), strict=True)):
        if len({window.dim for window in windows}) < len(windows):
            return 0.0
        window = windows[-1]
        nests += sum(1 + (bound(rows.extent) % window.unit(rows) != 0) for rows in member.rows[window.dim] or ())
        stages.append(_stage(member, windows, is_first=number == 0))
    if nests > _MOST_NESTS or sum(stage.window_bytes for stage in stages[:-1]) > SCRATCH_BYTES:
        return 0.0
    return saved_by_chain(cpu, stages, prod(counts[:-1]), counts[-1], nests)


def _count(extent: Dim, window: Window) -> int:
    """Of bands. Where a call decides it, threads must have enough of them for a small call, and a batch of one."""
    rows = extent if isinstance(extent, int) else 1 if window.dim == 0 else -(-bound(extent) // _SMALL_CALL)
    return -(-(rows - window.first) // window.step)


@cache
def _stage(member: _Member, windows: tuple[Window, ...], is_first: bool) -> Stage:
    window, sizes, spans = windows[-1], list(map(bound, member.shape)), {each.dim: each.span for each in windows}
    needed = [spans.get(dim, size) for dim, size in enumerate(sizes)]
    unit = window.unit(max(member.rows[window.dim] or (), key=lambda rows: bound(rows.extent)))
    at_once = [unit if dim == window.dim else size for dim, size in enumerate(needed)]
    inner = member.order[max(map(member.order.index, spans)) :]
    shared = (read for read in (*member.reads, *[member.source] * is_first) if read and window.dim not in read.dims)
    return Stage(
        cycles=member.cycles,
        bytes=prod(sizes) * member.item_bytes,
        window_bytes=aligned(prod(needed) * member.item_bytes),
        run_bytes=prod(needed[dim] for dim in inner) * member.item_bytes,
        overlap=(window.span - window.step) / sizes[window.dim],
        shared_bytes=sum(read.bytes // prod(sizes[dim] for dim in read.dims.intersection(spans)) for read in shared),
        is_window=member.is_window,
        fewer_rows=1 / prod(at_once[dim] for dim in member.sharing) - 1 / prod(sizes[dim] for dim in member.sharing),
        fewer_columns=1 / at_once[member.innermost] - 1 / sizes[member.innermost] if member.sharing else 0,
    )
