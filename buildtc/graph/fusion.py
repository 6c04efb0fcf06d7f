"""Fuses elementwise nodes with each other, and onto the reduction that feeds them: bias, activation, residual.

A node joins a group only if the group is its only reader, and reads it element for element. So only a
group's last result is ever needed outside it, and the group can run where its last node did.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from buildtc.graph.primitives import Graph, Node
from buildtc.kernels.nest import Access, Apply, Nest, Step

_MAX_STEPS = 96  # The formula is repeated for every vector of a tile, so this bounds compile time.


@dataclass(eq=False)
class _Group:
    members: list[Node] = field(default_factory=list)  # Last first.
    steps: int = 0
    anchor: Node | None = None  # The one member that reduces.


def fuse(graph: Graph) -> None:
    """Also drops the nodes that no output needs."""
    outputs = graph.output_tensors
    groups: list[_Group] = []
    readers: dict[int, set[_Group | None]] = defaultdict(set)  # None for a reader that cannot fuse.
    for node in reversed(graph.nodes):
        if node.output not in outputs and not readers[node.output]:
            continue
        shape = graph.tensors[node.output].shape
        single = len(node.nests) == 1 and not node.in_order and not node.nests[0].is_indirect
        reduces = node.nests[0].reduction is not None
        group = next(iter(readers[node.output])) if len(readers[node.output]) == 1 else None
        if (
            group is None
            or node.output in outputs
            or not single
            or (reduces and group.anchor)
            or (not reduces and group.steps + len(node.nests[0].steps) > _MAX_STEPS)
        ):
            groups.append(group := _Group())
        group.members.append(node)
        group.steps += len(node.nests[0].steps)
        if reduces:
            group.anchor = node
        for nest in node.nests:
            for access in nest.reads():
                fusable = single and not reduces and graph.is_whole(access, shape)
                readers[access.tensor].add(group if fusable else None)
    graph.nodes = [_fused(group) for group in reversed(groups)]


def _fused(group: _Group) -> Node:
    last = group.members[0]
    if len(group.members) == 1:
        return last
    frame = (group.anchor or last).nests[0]
    steps: list[Step] = []
    results: dict[int, int] = {}  # From a member's tensor to the step that computes it.
    for member in reversed(group.members):
        (nest,) = member.nests
        if member is not group.anchor:
            nest = nest.substitute({axis.name: i for axis, i in zip(nest.axes, frame.store.index, strict=True)})
        numbers: list[int] = []
        for step in nest.steps:
            if isinstance(step, Access) and step.tensor in results:
                numbers.append(results[step.tensor])
                continue
            steps.append(replace(step, args=tuple(numbers[a] for a in step.args)) if isinstance(step, Apply) else step)
            numbers.append(len(steps) - 1)
        results[member.output] = numbers[-1]
    names = tuple(dict.fromkeys(name for member in reversed(group.members) for name in member.names))
    nest = Nest(frame.axes, replace(frame.store, tensor=last.output), tuple(steps))
    return replace(group.anchor or last, names=names, nests=(nest,))
