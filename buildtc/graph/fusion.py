"""Fuses elementwise nodes with each other and with the reductions around them.

A group takes either one reduction that feeds it (a convolution, with its bias, activation and residual), or any
number of reductions along one of its own dimensions (softmax, or a norm, however it was exported).

A node joins a group only if the group is its only reader, and reads it element for element. So only a group's
last result is ever needed outside it, and the group can run where its last node did.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from buildtc.graph.primitives import Graph, Node
from buildtc.graph.views import Shape, whole
from buildtc.kernels.nest import Access, Along, Apply, Nest, Step, axes_of

_MAX_STEPS = 96  # The formula is repeated for every vector of a tile, so this bounds compile time.


@dataclass(eq=False)
class _Group:
    shape: Shape
    members: list[Node] = field(default_factory=list)  # Last first.
    steps: int = 0
    anchor: Node | None = None  # The one member that reduces over axes of its own.
    row: int | None = None  # Or the dimension that members reduce along.


def fuse(graph: Graph) -> None:
    """Also drops the nodes that no output needs."""
    outputs, after_rows = graph.output_tensors, _after_rows(graph)
    groups: list[_Group] = []
    readers: dict[int, list[tuple[_Group | None, Node]]] = defaultdict(list)  # None where a reader cannot fuse.
    for node in reversed(graph.nodes):
        if node.output not in outputs and not readers[node.output]:
            continue
        candidates = {group for group, _ in readers[node.output]}
        group = candidates.pop() if len(candidates) == 1 and node.output not in outputs else None
        feeds_row = len({id(reader) for _, reader in readers[node.output]}) == 1 or node.output in after_rows
        if group is None or not _join(graph, group, node, node.output in after_rows, feeds_row):
            groups.append(group := _Group(graph.tensors[node.output].shape))
            group.anchor = node if node.nests[0].reduction else None
        group.members.append(node)
        group.steps += len(node.nests[0].steps)
        fusable = _is_plain(node) and node is not group.anchor
        for nest in node.nests:
            for access in (_as_row(nest, group) if fusable else nest).reads():
                in_place = access.index == whole(graph.tensors[access.tensor].shape)
                readers[access.tensor].append((group if fusable and in_place else None, node))
    graph.nodes = [_fused(group) for group in reversed(groups)]


def _is_plain(node: Node) -> bool:
    return len(node.nests) == 1 and not node.in_order and not node.nests[0].is_indirect


def _along_rows(graph: Graph, node: Node) -> bool:
    """Whether it reduces one float32 tensor along one axis, and no more."""
    reduction = node.nests[0].reduction
    if reduction is None or node.windowed or reduction.initial or graph.tensors[node.output].dtype != "float32":
        return False
    return len(reduction.axes) == len(reduction.factors) == 1 and reduction.axes[0].most > 1


def _after_rows(graph: Graph) -> set[int]:
    """The results of such reductions, and of the elementwise nodes that follow, up to one that is read elsewhere."""
    elementwise = {node.output for node in graph.nodes if _is_plain(node) and not node.nests[0].reduction}
    rows = {node.output for node in graph.nodes if _along_rows(graph, node)}
    fusable = elementwise | rows
    needed = {tensor for node in graph.nodes if node.output not in fusable for tensor in node.inputs}
    for node in graph.nodes:
        if node.output in elementwise and any(tensor in rows and tensor not in needed for tensor in node.inputs):
            rows.add(node.output)
    return rows


def _join(graph: Graph, group: _Group, node: Node, after_rows: bool, feeds_row: bool) -> bool:
    """Makes room in the group for a node that only it reads, if it can."""
    shape, reduction = graph.tensors[node.output].shape, node.nests[0].reduction
    if not _is_plain(node) or len(shape) != len(group.shape):
        return False
    if not reduction and group.steps + len(node.nests[0].steps) > _MAX_STEPS:
        return False
    if shape == group.shape:
        if reduction and not group.anchor and group.row is None:
            group.anchor = node
            return True
        # What a row's reductions all start from is better computed once, by the kernel before.
        return not reduction and (group.row is None or feeds_row)
    row, *others = (dim for dim, extent in enumerate(shape) if extent != group.shape[dim])
    if others or shape[row] != 1 or not after_rows or group.anchor or group.row not in (None, row):
        return False
    if reduction and not (_along_rows(graph, node) and reduction.axes[0].extent == group.shape[row]):
        return False
    group.row = row
    return True


def _as_row(nest: Nest, group: _Group) -> Nest:
    """A member's reduction along the group's row, in terms of the group's axes."""
    if not nest.reduction:
        return nest
    assert group.row is not None
    position = whole(group.shape)[group.row]
    factor = nest.reduction.factors[0].substitute({nest.reduction.axes[0].name: position})
    return replace(nest, steps=(factor, Along(nest.reduction.combine, 0, position)))


def _fused(group: _Group) -> Node:
    last = group.members[0]
    if len(group.members) == 1:
        return last
    frame = (group.anchor or last).nests[0]
    values = {axis.name: index for axis, index in zip(axes_of(group.shape), frame.store.index, strict=True)}
    steps: list[Step] = []
    results: dict[int, int] = {}  # From a member's tensor to the step that computes it.
    for member in reversed(group.members):
        (nest,) = member.nests
        numbers: list[int] = []
        for step in (nest if member is group.anchor else _as_row(nest, group).substitute(values)).steps:
            if isinstance(step, Access) and step.tensor in results:
                numbers.append(results[step.tensor])
                continue
            if isinstance(step, Apply):
                step = replace(step, args=tuple(numbers[arg] for arg in step.args))
            steps.append(replace(step, arg=numbers[step.arg]) if isinstance(step, Along) else step)
            numbers.append(len(steps) - 1)
        results[member.output] = numbers[-1]
    names = tuple(dict.fromkeys(name for member in reversed(group.members) for name in member.names))
    nest = Nest(frame.axes, replace(frame.store, tensor=last.output), tuple(steps))
    return replace(group.anchor or last, names=names, nests=(nest,))
