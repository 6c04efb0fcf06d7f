"""A view is a tensor seen through an index map. Reshapes, transposes, slices and broadcasts only change the
map, and the kernel that reads the view does the work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from buildtc.artifacts.expressions import ZERO, Expr, dot, unravel
from buildtc.kernels.nest import Access, axes_of, indices

Shape = tuple[int, ...]


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[position + 1 :]) for position in range(len(shape)))


def whole(shape: Sequence[int]) -> tuple[Expr, ...]:
    """The index that visits every element of a shape."""
    return indices(axes_of(shape))


@dataclass(frozen=True)
class View:
    shape: Shape
    dtype: str
    access: Access  # In terms of `whole(shape)`.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_affine(self) -> bool:
        return all(position.is_affine for position in self.access.index)

    def at(self, index: Sequence[Expr]) -> Access:
        return self.access.substitute({axis.name: i for axis, i in zip(axes_of(self.shape), index, strict=True)})

    def mapped(self, shape: Sequence[int], index: Sequence[Expr]) -> View:
        """The view whose element `whole(shape)` is element `index` of this one."""
        return View(tuple(shape), self.dtype, self.at(index))

    def broadcast(self, shape: Sequence[int]) -> View:
        trailing = whole(shape)[len(shape) - self.rank :]
        return self.mapped(shape, [ZERO if n == 1 else i for n, i in zip(self.shape, trailing, strict=True)])

    def transposed(self, order: Sequence[int]) -> View:
        shape = [self.shape[dim] for dim in order]
        return self.mapped(shape, [whole(shape)[list(order).index(dim)] for dim in range(self.rank)])

    def sliced(self, dim: int, start: int, count: int, step: int = 1) -> View:
        shape = (*self.shape[:dim], count, *self.shape[dim + 1 :])
        return self.mapped(shape, [i * step + start if d == dim else i for d, i in enumerate(whole(shape))])

    def reshaped(self, shape: Sequence[int]) -> View:
        if 0 in shape:
            return self.mapped(shape, [ZERO] * self.rank)
        return self.mapped(shape, unravel(dot(whole(shape), row_major(shape)), self.shape))
