"""The ONNX operators. Each is one function that checks shapes and lowers to primitives.

To add one, write a function with `@operator` in the file of its family.
"""

from buildtc.graph.operators import constants, convolution, elementwise, linear, movement, pooling, reduction
from buildtc.graph.operators.call import OPERATORS, Call

__all__ = [
    "OPERATORS",
    "Call",
    "constants",
    "convolution",
    "elementwise",
    "linear",
    "movement",
    "pooling",
    "reduction",
]
