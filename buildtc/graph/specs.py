"""Turns a node into the spec of a kernel and the list of its operands, with its weights packed for it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from buildtc.artifacts.expressions import dot
from buildtc.artifacts.scopes import TEXEL
from buildtc.graph.layout import Layout
from buildtc.graph.precision import is_float_product
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.recipe import Packing
from buildtc.graph.scopes import Scopes, Texture
from buildtc.graph.views import is_fixed, row_major, whole
from buildtc.kernels.axes import in_memory_order, merged
from buildtc.kernels.nest import Access, Guard, Nest, axes_of, indices, volume
from buildtc.kernels.spec import Machine, Scheduled, Spec, in_order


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
    numbers = {node.output: 0}
    packings: dict[int, Packing] = {}

    def numbered(access: Access) -> Access:
        return Access(numbers.setdefault(access.tensor, len(numbers)), access.index)

    def dtype_of(tensor: int) -> str:
        return packings[tensor].dtype if tensor in packings else graph.tensors[tensor].dtype

    def schedule(nest: Nest) -> Scheduled:
        dtypes = tuple(dtype_of(factor.tensor) for factor in (nest.reduction.factors if nest.reduction else ()))
        return machine.schedule(merged(nest).map_accesses(numbered), node.output in scopes.activations, dtypes)

    def operand(tensor: int) -> Operand:
        if tensor in packings:
            return Operand(packings[tensor], scopes.weights(node, packings[tensor]))
        shape = graph.tensors[tensor].shape
        if graph.is_constant(tensor):
            return Operand(Packing(Access(tensor, whole(shape)), axes_of(shape), graph.tensors[tensor].dtype))
        return Operand(tensor, scopes.activations.get(tensor))

    nests = []
    for logical in node.nests:
        flat = layout.flat(logical)
        nest = in_memory_order(flat)
        factors = logical.reduction.factors if logical.reduction else ()
        if node.in_order:
            scheduled = in_order(flat.map_accesses(numbered))
        elif len(factors) == 2 and _can_pack(graph, nest, factors[1]):
            stand_in = -1 - len(packings)  # For the packed weights, among the tensors.
            can_narrow = is_float_product(graph, nest) and not node.full_precision
            narrow = can_narrow and machine.narrows(nest).weights and machine.precision
            nest, packings[stand_in] = _in_reading_order(
                nest, factors[1], stand_in, narrow or dtype_of(factors[1].tensor)
            )
            scheduled, packings[stand_in] = _blocked(schedule(nest), packings[stand_in])
        else:
            scheduled = schedule(nest)
        nests.append(scheduled)
    operands = tuple(map(operand, numbers))
    images = tuple(operand.texture.size[1] if operand.texture else 0 for operand in operands)
    dtypes = tuple(map(dtype_of, numbers))
    dims = tuple(sorted({int(name[1:]) for scheduled in nests for name in scheduled.nest.dimensions()}))
    return Launch(node, Spec(tuple(nests), dtypes, images, dims, machine.threads(tuple(nests))), operands)


def _can_pack(graph: Graph, nest: Nest, weights: Access) -> bool:
    """Packing reads every element that the axes reach, so none may be there only for a guard to skip."""
    assert nest.reduction
    axes = [axis for axis in nest.axes if weights.uses(axis)] + list(nest.reduction.axes)
    if not graph.is_constant(weights.tensor) or not is_fixed([axis.extent for axis in axes]):
        return False
    shape = graph.tensors[weights.tensor].shape
    guarded = (not Guard(i, n).always for i, n in zip(weights.index, shape, strict=True) if nest.reduction.guards)
    return all(position.is_static for position in weights.index) and not any(guarded)


def _with_weights(nest: Nest, weights: Access) -> Nest:
    assert nest.reduction
    return nest.with_reduction(replace(nest.reduction, factors=(nest.reduction.factors[0], weights)))


def _in_reading_order(nest: Nest, weights: Access, stand_in: int, dtype: str) -> tuple[Nest, Packing]:
    """Store the weights by outer axis, then reduced axis, then the axis that vectors run along."""
    assert nest.reduction
    outer, columns = ([axis for axis in axes if weights.uses(axis)] for axes in (nest.axes[:-1], nest.axes[-1:]))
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
    index = (row // depth, columns.index // block, row % depth, columns.index % block)
    nest = _with_weights(nest, Access(weights.tensor, (dot(index, row_major(packing.shape)),)))
    return replace(scheduled, nest=nest), packing
