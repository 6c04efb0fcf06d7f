"""Plans the memory of intermediate tensors: offsets in one workspace, or slots that they take turns in.

Tensors that are live at the same step never share memory. `steps` lists the tensors that each step touches.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod
from operator import itemgetter

ALIGNMENT = 64  # A cache line, and the widest vector.

_SLOTS_TRIED = 64  # Of the free ones, which keeps the time linear.

_Span = tuple[int, int]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(steps: Sequence[Sequence[int]], sizes: Mapping[int, int]) -> dict[int, int]:
    """The byte offset of each tensor in `sizes`.

    The largest go first, each to the lowest gap that is free for all its life. That also makes neighbouring
    layers reuse the same low addresses, which are the ones in the cache.
    """
    lives = _lives(steps, sizes)
    # Taken ranges, by the nodes of a binary tree over the steps: those taken for all of a node's steps, and for any.
    throughout: dict[int, list[_Span]] = defaultdict(list)
    sometime: dict[int, list[_Span]] = defaultdict(list)
    offsets = {}
    for tensor in sorted(lives, key=lambda tensor: -sizes[tensor]):
        inside, above = _tree_nodes(lives[tensor], 1 << len(steps).bit_length())
        offset, size = 0, aligned(sizes[tensor])
        for start, end in heapq.merge(*(sometime[node] for node in inside), *(throughout[node] for node in above)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[tensor] = offset
        for spans in (*(throughout[node] for node in inside), *(sometime[node] for node in inside | above)):
            _take(spans, offset, offset + size)
    return offsets


def _tree_nodes(life: range, leaves: int) -> tuple[set[int], set[int]]:
    """The fewest nodes that cover exactly these steps, and their ancestors."""
    inside, first, end = set(), life.start + leaves, life.stop + leaves
    while first < end:
        inside |= {node for node, odd in ((first, first % 2), (end - 1, end % 2)) if odd}
        first, end = (first + 1) // 2, end // 2
    return inside, {node >> level for node in inside for level in range(1, node.bit_length())}


def _take(spans: list[_Span], start: int, end: int) -> None:
    """Keeps the spans sorted, and apart."""
    first, last = bisect_left(spans, start, key=itemgetter(1)), bisect_right(spans, end, key=itemgetter(0))
    if first < last:
        start, end = min(start, spans[first][0]), max(end, spans[last - 1][1])
    spans[first:last] = [(start, end)]


def share(steps: Sequence[Sequence[int]], sizes: Mapping[int, tuple[int, int]]) -> list[tuple[list[int], int]]:
    """Slots for rectangles, given as (height, width): the tensors of each, and its area.

    A slot has the largest height and the largest width of its tensors. A tensor takes the free slot that has to
    grow least, unless a new one would be smaller than that growth.
    """
    members: list[list[int]] = []
    shapes: list[tuple[int, int]] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # A heap of (the step that ends it, slot).
    for tensor, life in _lives(steps, sizes).items():
        while busy and busy[0][0] <= life.start:
            free.append(heapq.heappop(busy)[1])
        height, width = sizes[tensor]
        grown = {slot: (max(height, shapes[slot][0]), max(width, shapes[slot][1])) for slot in free[-_SLOTS_TRIED:]}
        costs = [(prod(shape) - prod(shapes[slot]), prod(shape), slot) for slot, shape in grown.items()]
        growth, _, slot = min(costs, default=(height * width + 1, 0, 0))
        if growth > height * width:
            slot = len(shapes)
            members.append([])
            shapes.append((height, width))
        else:
            free.remove(slot)
            shapes[slot] = grown[slot]
        members[slot].append(tensor)
        heapq.heappush(busy, (life.stop, slot))
    return list(zip(members, map(prod, shapes), strict=True))


def _lives(steps: Sequence[Sequence[int]], wanted: Collection[int]) -> dict[int, range]:
    """In the order in which they begin."""
    lives: dict[int, range] = {}
    for number, tensors in enumerate(steps):
        for tensor in tensors:
            if tensor in wanted:
                lives[tensor] = range(lives[tensor].start if tensor in lives else number, number + 1)
    return lives
