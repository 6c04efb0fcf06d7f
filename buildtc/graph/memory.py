"""Places every intermediate tensor in one workspace. Tensors that are live at the same step never overlap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

ALIGNMENT = 64  # A cache line, and the widest vector.


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(steps: Sequence[Sequence[int]], sizes: Mapping[int, int]) -> dict[int, int]:
    """The byte offset of each tensor in `sizes`. `steps` lists the tensors that each step touches.

    The largest go first, each to the lowest gap that is free for all its life. That also makes neighbouring
    layers reuse the same low addresses, which are the ones in the cache.
    """
    lives: dict[int, range] = {}
    for number, tensors in enumerate(steps):
        for tensor in tensors:
            if tensor in sizes:
                lives[tensor] = range(lives[tensor].start if tensor in lives else number, number + 1)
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


def _with(spans: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    before = [span for span in spans if span[1] <= start]
    after = spans[len(before) :]
    if before and before[-1][1] == start:
        start = before.pop()[0]
    if after and after[0][0] == end:
        end = after.pop(0)[1]
    return [*before, (start, end), *after]
