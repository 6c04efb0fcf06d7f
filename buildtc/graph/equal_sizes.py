"""Gives a run-time size the form of an earlier one that is equal for every call.

Padding and cropping again, or cutting and joining again, would otherwise nest the size in itself with each layer.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from buildtc.artifacts.expressions import Dim, Expr, as_dim, bound
from buildtc.errors import BuildtcError

_MOST_TRIED = 2**20  # Values of a dimension.
_LONGEST_FORM = 5000  # Characters of an expression.


class EqualSizes:
    """Sizes that depend on one dimension are compared by trying each of its values."""

    def __init__(self, dimensions: Sequence[tuple[str, int]]) -> None:
        self._dimensions = dimensions
        self._keys: dict[Expr, object] = {}
        self._forms: dict[object, Dim] = {}

    def prefer(self, size: Dim) -> None:
        self._forms[self._key(size)] = as_dim(size)

    def simplest(self, size: Dim) -> Dim:
        earlier = self._forms.setdefault(self._key(size), as_dim(size))
        size = min(earlier, as_dim(size), key=lambda form: len(repr(form)))
        if len(repr(size)) > _LONGEST_FORM:
            raise BuildtcError("a run-time size has become too intricate a formula. Bind its dimensions without up_to.")
        return size

    def _key(self, size: Dim) -> object:
        if not isinstance(size, Expr) or len(names := size.dimensions()) != 1:
            return size
        if size not in self._keys:
            _, most = self._dimensions[int(names[0][1:])]
            if most > _MOST_TRIED or bound(size) > 2**60:
                return size
            with np.errstate(all="ignore"):
                values = size.evaluate({names[0]: np.arange(1, most + 1)}, np.minimum)
            self._keys[size] = names[0], hashlib.sha256(values).digest()
        return self._keys[size]
