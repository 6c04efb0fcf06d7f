"""Discrete Fourier transforms, as products with a matrix of roots of unity."""

from __future__ import annotations

from decimal import Decimal
from functools import cache

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import as_dim, minimum
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.contraction import Term, contracted
from buildtc.graph.operators.places import require_shape
from buildtc.graph.views import View, whole

_LONGEST = 4096  # The matrix grows with the square of the length.
_PI = Decimal("3.141592653589793238462643383279")


@cache
def _cosines(length: int) -> list[float]:
    """Of each multiple of a turn over `4 * length`. A series in decimals gives the same bits on every machine,
    and the symmetries keep zeros exact."""

    def cosine(step: int) -> float:
        square, total = (_PI * step / (2 * length)) ** 2, Decimal(1)
        for power in range(26, 0, -2):
            total = 1 - total * square / (power * (power - 1))
        return float(total)

    quarter = [cosine(step) for step in range(length)]
    half = [*quarter, 0.0, *(-value for value in quarter[:0:-1])]
    return [*half, *(-value for value in half)]


def _transformed(call: Call, x: View, length: int, inverse: bool, onesided: bool) -> View:
    """Along the last dimension but one. The last holds a real part, and may hold an imaginary one."""
    graph, parts = call.graph, int(x.shape[-1])
    call.require(is_float(x.dtype) and parts in (1, 2), "the input must be floats, with a last dimension of 1 or 2")
    call.require(0 < length <= _LONGEST, f"a transform's length must be from 1 to {_LONGEST}")
    call.require(not onesided or parts == 1 + inverse, "onesided takes real signals to complex spectra, or back")
    to_real = onesided and inverse
    given = as_dim(minimum(x.shape[-2], length // 2 + 1 if to_real else length))
    shape = [int(given), parts, length // 2 + 1 if onesided and not inverse else length, 1 if to_real else 2]
    source, source_part, target, target_part = whole(shape)
    # An imaginary part is a quarter turn.
    angle = source * target * (4 if inverse else -4) + (source_part - target_part) * length
    dtype = "float32" if x.dtype == "float16" else x.dtype
    roots = graph.literal(_cosines(length), dtype)
    f = Formula(shape)
    root = f.read(roots, [angle % (4 * length)])
    if to_real:  # Each frequency stands for its mirror image too, unless it is its own.
        root = f.apply("select", f.apply("equal", f.position(2 * source % length), 0), root, f.apply("mul", root, 2))
    matrix = graph.compute(f, f.apply("div", root, length) if inverse else root)
    outer = range(x.rank - 2)
    signal = Term(graph.cast(x.sliced(x.rank - 2, 0, given), dtype), [*outer, "source", "part"])
    columns = Term(matrix.reshaped([*shape[:2], shape[2] * shape[3]]), ["source", "part", "target"])
    result = contracted(graph, signal, columns, [*outer, "target"])
    return graph.cast(result, x.dtype).reshaped([*x.shape[:-2], *shape[2:]])


def _one_integer(call: Call, position: int, default: int | None = None) -> int:
    if default is not None and not call.optional(position):
        return default
    values = call.known_ints(position)
    call.require(len(values) == 1, f"input {position} must be one number")
    return values[0]


@operator("DFT")
def dft(call: Call) -> View:
    x = call.input()
    dim = call.dim(call.attribute("axis", int, 1) if call.opset < 20 else _one_integer(call, 2, -2), x.rank)
    call.require(dim < x.rank - 1, "the last dimension holds the parts of a number, and cannot be transformed")
    inverse, onesided = (bool(call.attribute(name, int, 0)) for name in ("inverse", "onesided"))
    # ONNX's tests of it expect their own rounding noise, so an exact answer does not conform.
    call.require(onesided or not inverse, "the complex inverse is not supported. Conjugate, transform and conjugate")
    natural = 2 * (x.shape[dim] - 1) if inverse and onesided else x.shape[dim]
    length = _one_integer(call, 1) if call.optional(1) else int(natural)
    order = [*range(dim), *range(dim + 1, x.rank - 1), dim, x.rank - 1]
    result = _transformed(call, x.transposed(order), length, inverse, onesided)
    return result.transposed([order.index(place) for place in range(x.rank)])


@operator("STFT")
def stft(call: Call) -> View:
    x, step, window = call.input(), _one_integer(call, 1), call.optional(2)
    x = x.reshaped([*x.shape, 1]) if x.rank == 2 else x  # PyTorch leaves out the last dimension.
    call.require(x.rank == 3 and step > 0, "the signal needs 3 dimensions, and frame_step must be positive")
    length = _one_integer(call, 3) if call.optional(3) else int(window.size if window else x.shape[1])
    call.require(length > 0 and x.shape[1] >= length, f"a frame of {length} does not fit the signal")
    shape = [x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]]
    batch, frame, sample, part = whole(shape)
    frames = x.mapped(shape, [batch, frame * step + sample, part])
    if window:
        require_shape(call, window, [length], "window")
        frames = call.graph.apply("mul", frames, window.reshaped([length, 1]))
    return _transformed(call, frames, length, False, bool(call.attribute("onesided", int, 1)))
