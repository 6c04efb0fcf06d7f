"""Rewrites a 3x3 convolution by Winograd's minimal filtering, where the CPU's cost model says that it wins.

Patches of the input and the weights are each transformed by fixed matrices. Their products, summed over the channels,
are a batch of matrix products, and a third matrix turns those into a tile of outputs. A 4x4 tile takes 36
multiplications in place of 144. The weights' transform is part of the weight recipe.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from buildtc.artifacts.expressions import ZERO, Dim, Expr, bound, ceil_div, minimum, product, symbol
from buildtc.graph.formula import Formula
from buildtc.graph.jumps import before_jumps
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.structure import MAX_ELEMENTS
from buildtc.graph.views import View, whole
from buildtc.kernels.cpu import Cpu
from buildtc.kernels.cpu_costs import winograd_tile
from buildtc.kernels.nest import Access, Axis, Matrix, Mix, Nest, Reduction, axes_of, volume
from buildtc.kernels.spec import ELEMENT_BYTES, LINE_BYTES, PAGE_BYTES

_TAPS = 3
# This tile only adds and halves, and no output takes in anything beyond its own window. So a window of zeros gives 0
# and small integers stay exact, as they must where a convolution counts the pixels of a mask and the count is compared.
_EXACT_TILE = 2
_SPARE_CHANNELS = LINE_BYTES // ELEMENT_BYTES


class _Matrices(NamedTuple):
    data: Matrix
    weights: Matrix
    result: Matrix


# By the side of a tile. They interpolate at 0, 1, -1 and infinity, and the larger also at 2 and -2.
_MATRICES = {
    2: _Matrices(
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        ((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: _Matrices(
        (
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        (
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}


def use_winograd(graph: Graph, cpu: Cpu) -> None:
    exact = before_jumps(graph)
    nodes, graph.nodes = graph.nodes, []
    transformed: dict[tuple[Access, int], View] = {}  # Layers may share their weights.
    for node in nodes:
        nest, reduction = node.nests[0], node.nests[0].reduction
        if not reduction or not _is_plain_3x3(graph, node):
            graph.nodes.append(node)
            continue
        (batch, filters, height, width), channels = (axis.most for axis in nest.axes), reduction.axes[0].most
        tiles = [_EXACT_TILE] if node.output in exact else list(_MATRICES)
        tiles = [tile for tile in tiles if _fits(tile, batch, (height, width), channels, filters)]
        tile, narrow = winograd_tile(cpu, tiles, _extents((nest.axes[0], *nest.axes[2:])), channels, filters)
        if not tile:
            graph.nodes.append(node)
            continue
        graph.origin = node.names[0]
        if (key := (reduction.factors[1], tile)) not in transformed:
            transformed[key] = _weights(graph, nest, _MATRICES[tile].weights)
        _rewrite(graph, node, tile, transformed[key], narrow)


def _is_plain_3x3(graph: Graph, node: Node) -> bool:
    """Dense, in two dimensions, with no stride or dilation, on float32 weights, and with any padding in its input."""
    nest, reduction = node.nests[0], node.nests[0].reduction
    if not reduction or not node.windowed or reduction.guards or node.channel != 1 or len(reduction.factors) != 2:
        return False
    if len(nest.axes) != 4 or [axis.extent for axis in reduction.axes[1:]] != [_TAPS] * 2:
        return False
    (batch, filters, y, x), (channel, down, across), (data, weights) = nest.axes, reduction.axes, reduction.factors
    if min(axis.most for axis in (filters, y, x, channel)) < 2 or not graph.is_whole(nest.store, _extents(nest.axes)):
        return False
    if graph.tensors[data.tensor].dtype != "float32" or not _is_stored(graph, weights, (filters, *reduction.axes)):
        return False
    slides = data.substitute({y.name: y.index + down.index, x.name: x.index + across.index, **_zeros([down, across])})
    return slides == data and not data.uses(filters) and not any(map(weights.uses, (batch, y, x)))


def _is_stored(graph: Graph, weights: Access, axes: Sequence[Axis]) -> bool:
    """Whether the recipe can transform them: they are the same in every run, and no broadcast of fewer."""
    fixed = graph.is_constant(weights.tensor) and all(position.is_static for position in weights.index)
    return fixed and bound(volume(axes)) <= bound(product(graph.tensors[weights.tensor].shape))


def _fits(tile: int, batch: int, size: tuple[int, int], channels: int, filters: int) -> bool:
    """Whether the transformed tensors, which are larger than the layer's own, stay within the limit."""
    tiles = batch * prod(-(-extent // tile) for extent in size)
    largest = max(tiles * (max(channels, filters) + _SPARE_CHANNELS), channels * filters)
    return (tile + _TAPS - 1) ** 2 * largest <= MAX_ELEMENTS


def _extents(axes: Sequence[Axis]) -> tuple[Dim, ...]:
    return tuple(axis.extent for axis in axes)


def _zeros(axes: Sequence[Axis]) -> dict[str, Expr]:
    return {axis.name: ZERO for axis in axes}


def _weights(graph: Graph, nest: Nest, matrix: Matrix) -> View:
    """[side, side, channels, filters]."""
    assert nest.reduction
    channel, down, across = nest.reduction.axes
    axes = (down, across, channel, nest.axes[1])
    place = dict(zip((axis.name for axis in axes), whole(_extents(axes)), strict=True))
    view = graph.copy(View(_extents(axes), "float32", nest.reduction.factors[1].substitute(place)))
    for dim in (0, 1):
        result = graph.tensor([len(matrix) if d == dim else size for d, size in enumerate(view.shape)])
        nests = []
        for number, row in enumerate(matrix):
            f = Formula([1 if d == dim else size for d, size in enumerate(view.shape)])
            (factor, first), *others = ((c, f.read(view.sliced(dim, tap, 1))) for tap, c in enumerate(row) if c)
            total = first
            for coefficient, value in others:  # In units of the first coefficient, most need no multiplication.
                scaled = value if abs(coefficient) == abs(factor) else f.apply("mul", value, abs(coefficient / factor))
                total = f.apply("add" if coefficient / factor > 0 else "sub", total, scaled)
            total = total if factor == 1 else f.apply("mul", total, factor)
            nests.append(f.nest(total, result.sliced(dim, number, 1).access))
        view = graph.derive(result, nests)
    return view


def _rewrite(graph: Graph, node: Node, tile: int, weights: View, narrow: bool) -> None:
    (nest,), matrices, side = node.nests, _MATRICES[tile], tile + _TAPS - 1
    assert nest.reduction
    (batch, filters, y, x), (channel, *window) = nest.axes, nest.reduction.axes
    tiles = (side, side, batch.extent, ceil_div(y.extent, tile), ceil_div(x.extent, tile))
    taps = axes_of([side, side], "r")

    def mixed(rows: Sequence[Expr], matrix: Matrix) -> tuple[Mix, ...]:
        return tuple(Mix(row, tap.index, matrix) for row, tap in zip(rows, taps, strict=True))

    def add(shape: Sequence[Dim], reduction: Reduction, windowed: bool) -> View:
        # A spare cache line after the channels keeps a tile's points out of each other's cache sets.
        crowded = bound(product(shape[2:])) * ELEMENT_BYTES % (PAGE_BYTES // 2) == 0
        result = graph.tensor([*shape[:-1], shape[-1] + crowded * _SPARE_CHANNELS])
        nests = (Nest(axes_of(shape), result.at(whole(shape)), (reduction,)),)
        graph.nodes.append(Node(node.names, nests, len(shape) - 1, windowed=windowed, full_precision=not narrow))
        return result

    # A tile that hangs over the edge reads the last row or column again, for outputs that are then dropped.
    *point, image, row, column, depth = whole([*tiles, channel.extent])
    place = {batch.name: image, channel.name: depth, **_zeros(window)}
    for axis, number, tap in zip((y, x), (row, column), taps, strict=True):
        place[axis.name] = minimum(number * tile + tap.index, axis.extent + _TAPS - 2)
    patch = Reduction("add", taps, (nest.reduction.factors[0].substitute(place),), mixes=mixed(point, matrices.data))
    data = add([*tiles, channel.extent], patch, windowed=True)

    *outer, output = whole([*tiles, filters.extent])
    depth = symbol("r0", bound(channel.extent))
    factors = (data.at([*outer, depth]), weights.at([*outer[:2], depth, output]))
    products = add([*tiles, filters.extent], Reduction("add", axes_of([channel.extent], "r"), factors), windowed=False)

    source = products.at([*(tap.index for tap in taps), batch.index, y.index // tile, x.index // tile, filters.index])
    mixes = mixed([y.index % tile, x.index % tile], matrices.result)
    graph.nodes.append(
        replace(
            node, nests=(nest.with_reduction(Reduction("add", taps, (source,), (), nest.reduction.initial, mixes)),)
        )
    )
