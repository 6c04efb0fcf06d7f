"""Plans the memory of intermediate tensors: offsets in one workspace, or slots that they take turns in.

Tensors that are live at the same step never share memory. `steps` lists the tensors that each step touches.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod

ALIGNMENT = 64  # A cache line, and the widest vector.


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(steps: Sequence[Sequence[int]], sizes: Mapping[int, int]) -> dict[int, int]:
    """The byte offset of each tensor in `sizes`.

    The largest go first, each to the lowest gap that is free for all its life. That also makes neighbouring
    layers reuse the same low addresses, which are the ones in the cache.
    """
    lives = _lives(steps, sizes)
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # By step: sorted ranges, none touching.
    offsets = {}
    for tensor in sorted(lives, key=lambda tensor: -sizes[tensor]):
        offset, size = 0, aligned(sizes[tensor])
        for start, end in sorted({span for step in lives[tensor] for span in taken[step]}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[tensor] = offset
        for step in lives[tensor]:
            taken[step] = _with(taken[step], offset, offset + size)
    return offsets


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
        grown = {slot: (max(height, shapes[slot][0]), max(width, shapes[slot][1])) for slot in free}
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


def _with(spans: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    before = [span for span in spans if span[1] <= start]
    after = spans[len(before) :]
    if before and before[-1][1] == start:
        start = before.pop()[0]
    if after and after[0][0] == end:
        end = after.pop(0)[1]
    return [*before, (start, end), *after]
