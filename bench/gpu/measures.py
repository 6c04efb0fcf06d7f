"""How right an answer is, and how long it takes. It needs only numpy."""

import numpy as np

from bench.engine import BURST_SECONDS, WARM_SECONDS, Arrays, Infer, burst
from bench.processes import Failure
from buildtc.artifacts.dtypes import TOLERANCES


def relative_error(outputs: Arrays, expected: Arrays) -> float:
    """In the L2 norm, for the worst output."""
    pairs = [(outputs[name], array.astype(np.float64)) for name, array in expected.items()]
    return float(np.max([np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1) for found, wanted in pairs]))


def require_right(outputs: Arrays, expected: Arrays, precision: str | None = None) -> None:
    error = relative_error(outputs, expected)
    if not error <= TOLERANCES[precision]:
        raise Failure(f"the L2 error against ONNX Runtime is {error:.1e}")


def burst_of(infer: Infer) -> float:
    """The median seconds of a call, once warm."""
    burst(infer, WARM_SECONDS)
    return float(np.median(burst(infer, BURST_SECONDS)))
