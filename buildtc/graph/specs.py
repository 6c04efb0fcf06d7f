"""Turns a node into the spec of a kernel and the list of its operands, with its weights packed for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildtc.artifacts.expressions import as_expr, dot
from buildtc.artifacts.scopes import TEXEL
from buildtc.graph.bands import Piece, band
from buildtc.graph.layout import Layout
from buildtc.graph.memory import aligned
from buildtc.graph.precision import is_float_product
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.recipe import Packing
from buildtc.graph.scopes import Scopes, Texture
from buildtc.graph.views import is_fixed, row_major, whole
from buildtc.kernels.axes import in_memory_order, merged
from buildtc.kernels.cpu import in_band
from buildtc.kernels.nest import Access, Axis, Guard, Nest, axes_of, indices, volume
from buildtc.kernels.spec import TURN, Machine, Scheduled, Spec, Tiling, in_order


@dataclass(frozen=True)
class Operand:
    value: int | Packing  # A tensor that exists at run time, or an entry of weights.bin.
    texture: Texture | None = None


@dataclass(frozen=True)
class Launch:
    node: Node
    spec: Spec
    operands: tuple[Operand, ...]  # The result first.


def launch(graph: Graph, layout: Layout, scopes: Scopes, node: Node, machine: Machine) -> Launch:
    pieces = [Piece(node, nest) for nest in node.nests]
    bands, pieces, scratch = band(graph, layout, node) if node.cuts else ((), pieces, [])
    numbers = {tensor: number for number, tensor in enumerate([node.output, *scratch])}
    packings: dict[int, tuple[Node, Packing]] = {}

    def numbered(access: Access) -> Access:
        return Access(numbers.setdefault(access.tensor, len(numbers)), access.index)

    def dtype_of(tensor: int) -> str:
        return packings[tensor][1].dtype if tensor in packings else graph.tensors[tensor].dtype

    def schedule(nest: Nest) -> Scheduled:
        dtypes = tuple(dtype_of(factor.tensor) for factor in (nest.reduction.factors if nest.reduction else ()))
        return machine.schedule(merged(nest).map_accesses(numbered), node.output in scopes.activations, dtypes)

    def operand(tensor: int) -> Operand:
        if tensor in packings:
            return Operand(packings[tensor][1], scopes.weights(*packings[tensor]))
        shape = graph.tensors[tensor].shape
        if graph.is_constant(tensor):
            return Operand(Packing(Access(tensor, whole(shape)), axes_of(shape), graph.tensors[tensor].dtype))
        return Operand(tensor, scopes.activations.get(tensor))

    nests = []
    for member, logical, turns in pieces:
        flat = layout.flat(logical)
        nest, around = in_memory_order(flat), (*bands, Axis(TURN, turns.limit)) if turns else ()
        factors = logical.reduction.factors if logical.reduction else ()
        if member.in_order:
            scheduled = in_order(flat.map_accesses(numbered))
        elif len(factors) == 2 and _can_pack(graph, nest, factors[1], around):
            stand_in = -1 - len(packings)  # For the packed weights, among the tensors.
            can_narrow = is_float_product(graph, nest) and not member.full_precision
            dtype = (can_narrow and machine.narrows(nest).weights and machine.precision) or dtype_of(factors[1].tensor)
            nest, packing = _in_reading_order(nest, factors[1], stand_in, dtype, around)
            packings[stand_in] = member, packing
            scheduled, packing = _blocked(schedule(nest), packing)
            packings[stand_in] = member, packing
        else:
            scheduled = schedule(nest)
        nests.append(in_band(scheduled, turns, around) if turns else scheduled)
    tensors = list(numbers)
    operands = tuple(map(operand, [node.output, *tensors[1 + len(scratch) :]]))
    images = tuple(operand.texture.size[1] if operand.texture else 0 for operand in operands) + (0,) * len(scratch)
    sizes = [*(axis.extent for axis in bands), *(piece.turns.limit for piece in pieces if piece.turns)]
    names = {name for size in sizes for name in as_expr(size).dimensions()}
    dims = tuple(sorted(int(name[1:]) for name in names.union(*(each.nest.dimensions() for each in nests))))
    windows = tuple(aligned(graph.tensors[tensor].bytes) for tensor in scratch)
    dtypes, threads = tuple(map(dtype_of, tensors)), machine.threads(tuple(nests))
    return Launch(node, Spec(tuple(nests), dtypes, images, dims, threads, bands, windows), operands)


def _can_pack(graph: Graph, nest: Nest, weights: Access, around: Sequence[Axis]) -> bool:
    """Packing reads every element that the axes reach, so none may be there only for a guard to skip."""
    assert nest.reduction
    axes = [axis for axis in (*around, *nest.axes) if weights.uses(axis)] + list(nest.reduction.axes)
    if not graph.is_constant(weights.tensor) or not is_fixed([axis.extent for axis in axes]):
        return False
    shape = graph.tensors[weights.tensor].shape
    guarded = (not Guard(i, n).always for i, n in zip(weights.index, shape, strict=True) if nest.reduction.guards)
    return all(position.is_static for position in weights.index) and not any(guarded)


def _with_weights(nest: Nest, weights: Access) -> Nest:
    assert nest.reduction
    return nest.with_reduction(replace(nest.reduction, factors=(nest.reduction.factors[0], weights)))


def _in_reading_order(
    nest: Nest, weights: Access, stand_in: int, dtype: str, around: Sequence[Axis]
) -> tuple[Nest, Packing]:
    """Store the weights by outer axis, then reduced axis, then the axis that vectors run along."""
    assert nest.reduction
    outer, columns = (
        [axis for axis in axes if weights.uses(axis)] for axes in ((*around, *nest.axes[:-1]), nest.axes[-1:])
    )
    axes = (*outer, *nest.reduction.axes, *columns)
    offset = dot(indices(axes), row_major([axis.extent for axis in axes]))
    return _with_weights(nest, Access(stand_in, (offset,))), Packing(weights, axes, dtype)


def _blocked(scheduled: Scheduled, packing: Packing) -> tuple[Scheduled, Packing]:
    """Cut the weights into blocks as wide as the tile, and of whole pixels."""
    nest = scheduled.nest
    assert nest.reduction
    weights, columns = nest.reduction.factors[1], nest.axes[-1]
    if weights.offset.stride(columns.name) != 1:
        return scheduled, packing
    depth = int(volume(nest.reduction.axes))
    block = max(TEXEL, min(scheduled.choice.columns, 1 << (columns.most - 1).bit_length()))
    packing = replace(packing, depth=depth, columns=columns.most, block=block)
    row = (weights.offset - columns.index) // columns.most
    index = [row // depth, columns.index // block, row % depth, columns.index % block]
    if isinstance(scheduled.choice, Tiling) and scheduled.choice.pairs:
        last = nest.reduction.axes[-1]
        packing = replace(packing, paired=last.most)
        pair = (index[2] - last.index) // last.most * -(-last.most // 2) + last.index // 2
        index[2:] = pair, index[3] * 2 + last.index % 2
    nest = _with_weights(nest, Access(weights.tensor, (dot(index, row_major(packing.shape)),)))
    return replace(scheduled, nest=nest), packing
