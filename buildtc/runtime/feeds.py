"""Inputs for a model when the user gives none: seeded, and the same on every machine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.runtime.metadata import TensorInfo

Arrays = dict[str, NDArray[Any]]


def seeded_feeds(inputs: Iterable[TensorInfo]) -> Arrays:
    """Noise, or else zeros and ones, which are valid as indices and as masks."""
    random = np.random.default_rng(0)
    return {
        info.name: np.asarray(
            random.standard_normal(info.shape) if "float" in info.dtype else random.integers(0, 2, info.shape),
            info.dtype,
        )
        for info in inputs
    }
