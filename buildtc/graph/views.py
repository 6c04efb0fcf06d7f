"""A view is a tensor seen through an index map. Reshapes, transposes, slices and broadcasts only change the
map, and the kernel that reads the view does the work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_dim, dot, product, unravel
from buildtc.kernels.nest import Access, axes_of, indices

Shape = tuple[Dim, ...]


def as_shape(extents: Sequence[Dim]) -> Shape:
    return tuple(map(as_dim, extents))


def is_fixed(shape: Sequence[Dim]) -> bool:
    return all(isinstance(as_dim(extent), int) for extent in shape)


def row_major(shape: Sequence[Dim]) -> Shape:
    return as_shape([product(shape[position + 1 :]) for position in range(len(shape))])


def whole(shape: Sequence[Dim]) -> tuple[Expr, ...]:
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
    def size(self) -> Dim:
        return as_dim(product(self.shape))

    @property
    def depth(self) -> int:
        """How deeply the divisions in its index map nest."""
        return max((position.depth for position in self.access.index), default=0)

    def at(self, index: Sequence[Expr]) -> Access:
        return self.access.substitute({axis.name: i for axis, i in zip(axes_of(self.shape), index, strict=True)})

    def mapped(self, shape: Sequence[Dim], index: Sequence[Expr]) -> View:
        """The view whose element `whole(shape)` is element `index` of this one."""
        return View(as_shape(shape), self.dtype, self.at(index))

    def broadcast(self, shape: Sequence[Dim]) -> View:
        trailing = whole(shape)[len(shape) - self.rank :]
        return self.mapped(shape, [ZERO if n == 1 else i for n, i in zip(self.shape, trailing, strict=True)])

    def transposed(self, order: Sequence[int]) -> View:
        shape = [self.shape[dim] for dim in order]
        return self.mapped(shape, [whole(shape)[list(order).index(dim)] for dim in range(self.rank)])

    def sliced(self, dim: int, start: Dim, count: Dim, step: int = 1) -> View:
        shape = (*self.shape[:dim], count, *self.shape[dim + 1 :])
        return self.mapped(shape, [i * step + start if d == dim else i for d, i in enumerate(whole(shape))])

    def reshaped(self, shape: Sequence[Dim]) -> View:
        """Runs of dimensions with equal products map to each other, which keeps divisions few and small."""
        if 0 in shape:
            return self.mapped(shape, [ZERO] * self.rank)
        ends = {product(shape[:end]): end for end in range(len(shape) + 1)}
        index: list[Expr] = []
        positions, start = whole(shape), 0
        for count in range(1, self.rank + 1):
            end = len(shape) if count == self.rank else ends.get(product(self.shape[:count]))
            if end is not None:
                index += unravel(dot(positions[start:end], row_major(shape[start:end])), self.shape[len(index) : count])
                start = end
        return self.mapped(shape, index)
