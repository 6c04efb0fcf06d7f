"""The weight recipe: how to make weights.bin from the values in the file. Planning writes it without seeing
them, so new values need only `pack` again."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from buildtc.artifacts.dtypes import ITEM_BYTES, PRECISIONS, stored_as
from buildtc.errors import BuildtcError
from buildtc.graph.evaluate import Array, assign, evaluate, narrowed, read
from buildtc.graph.structure import Stored
from buildtc.kernels.nest import Access, Axis, Nest, volume


@dataclass(frozen=True)
class Derived:
    shape: tuple[int, ...]
    dtype: str
    nests: tuple[Nest, ...]


@dataclass(frozen=True)
class Packing:
    """The elements of `access` in the order of `axes`, seen as [outer, depth, columns], and stored as
    [outer, columns / block, depth, block]. A kernel then reads each block from start to end.

    If the depth is `paired`, it is made of runs of that length. Each is filled up to an even one with a zero, and a
    block holds two neighbours of a run side by side: [depth / 2, block * 2]."""

    access: Access
    axes: tuple[Axis, ...]
    dtype: str
    depth: int = 1
    columns: int = 1
    block: int = 1
    paired: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        outer = int(volume(self.axes)) // (self.depth * self.columns)
        inside = (self.depth // self.paired * -(-self.paired // 2), 2 * self.block) if self.paired else ()
        return outer, -(-self.columns // self.block), *(inside or (self.depth, self.block))

    @property
    def bytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Recipe:
    tensors: tuple[tuple[int, Stored | Derived], ...]  # Each after those that it is derived from.
    entries: tuple[tuple[int, Packing], ...]  # With their byte offsets.
    size: int


CLASSES = (Derived, Packing, Recipe, Stored)


def pack(recipe: Recipe, weight: Callable[[int], memoryview]) -> memoryview:
    """`weight(n)` starts with the bytes of weight `n`. Only a few derived tensors are in memory at once."""
    packed = np.zeros(recipe.size, np.uint8)
    entries = defaultdict(list)
    for offset, packing in recipe.entries:
        entries[packing.access.tensor].append((offset, packing))
    readers = Counter(source for _, tensor in recipe.tensors for source in _sources(tensor))
    arrays: dict[int, Array] = {}
    for number, tensor in recipe.tensors:
        if isinstance(tensor, Derived):
            arrays[number] = evaluate(tensor.nests, tensor.shape, tensor.dtype, arrays)
        else:
            content = tensor.content if isinstance(tensor.content, bytes) else weight(tensor.content)
            array = np.frombuffer(content, tensor.dtype, prod(tensor.shape)).reshape(tensor.shape)
            arrays[number] = array.astype(stored_as(tensor.dtype), copy=False)
        dtypes = {packing.dtype for _, packing in entries[number]}
        rounded = {dtype: _in_precision(arrays[number], dtype) for dtype in dtypes.intersection(PRECISIONS)}
        for offset, packing in entries[number]:
            source = rounded.get(packing.dtype, arrays[number])
            _write(packing, source, np.ndarray(packing.shape, source.dtype, packed.data, offset))
        readers.subtract(_sources(tensor))
        for done in (number, *_sources(tensor)):
            if not readers[done]:
                del arrays[done]
    return packed.data


def _sources(tensor: Stored | Derived) -> set[int]:
    nests = tensor.nests if isinstance(tensor, Derived) else ()
    return {access.tensor for nest in nests for access in nest.reads()}


def _in_precision(array: Array, precision: str) -> Array:
    bits = narrowed(array, precision)
    if precision == "float16" and (lost := array[(bits & 0x7FFF) == 0x7C00]).size and np.isfinite(lost).any():
        raise BuildtcError(
            f"a weight of {lost[np.isfinite(lost)][0]:g} is beyond float16, whose largest number is 65504. "
            'Use precision = "bfloat16", which has the range of float32.'
        )
    return bits


def _write(packing: Packing, source: Array, target: Array) -> None:
    values = read(source, packing.access.index, packing.axes).reshape(-1, packing.depth, packing.columns)
    if packing.paired:
        runs = values.reshape(len(values), -1, packing.paired, packing.columns)
        pairs = runs[:, :, ::2].astype(np.uint32)
        pairs[:, :, : packing.paired // 2] |= runs[:, :, 1::2].astype(np.uint32) << 16
        values, target = pairs.reshape(len(values), -1, packing.columns), target.view(np.uint32)
    blocks, left_over = divmod(packing.columns, packing.block)
    if blocks:
        split = (*values.shape[:2], blocks, packing.block)
        assign(target[:, :blocks], values[..., : blocks * packing.block].reshape(split).transpose(0, 2, 1, 3))
    if left_over:
        target[:, blocks, :, :left_over] = values[..., -left_over:]
