"""The geometry that convolution and pooling share: a window sliding over any number of dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from buildtc.artifacts.expressions import Expr
from buildtc.graph.operators.call import Call
from buildtc.kernels.nest import Guard


@dataclass(frozen=True)
class Slide:
    """The window's movement along one dimension."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    def position(self, output: Expr, tap: Expr) -> Expr:
        """Negative, or `size` and more, in the padding."""
        return output * self.stride + tap * self.dilation - self.before


def slides(call: Call, sizes: Sequence[int], kernel: Sequence[int], ceil_mode: bool = False) -> list[Slide]:
    rank = len(sizes)
    strides, dilations = call.ints("strides", [1] * rank), call.ints("dilations", [1] * rank)
    pads, auto_pad = call.ints("pads", [0] * 2 * rank), call.attribute("auto_pad", str, "NOTSET")
    call.require(
        len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank,
        f"kernel_shape, strides, dilations and pads must describe {rank} spatial dimensions",
    )
    call.require(all(0 < n < 2**31 for n in (*kernel, *strides, *dilations)), "the window's sizes must be positive")
    call.require(all(0 <= pad < 2**31 for pad in pads), "pads must not be negative")
    call.require(auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {auto_pad!r} is unknown")
    result = []
    for dim, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        reach = (taps - 1) * dilation + 1
        before, after = (0, 0) if auto_pad == "VALID" else (pads[dim], pads[rank + dim])
        if auto_pad.startswith("SAME"):
            total = max(0, (-(-size // stride) - 1) * stride + reach - size)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        room = size + before + after - reach
        outputs = room // stride + 1
        # Rounding up adds a window, unless that window would start in the padding.
        if ceil_mode and auto_pad in ("", "NOTSET"):
            outputs = -(-room // stride) + 1
            outputs -= (outputs - 1) * stride >= size + before
        call.require(outputs > 0, f"a window of {reach} does not fit a padded size of {size + before + after}")
        result.append(Slide(size, taps, stride, dilation, before, after, outputs))
    return result


def inside(window: Sequence[Slide], positions: Sequence[Expr]) -> tuple[Guard, ...]:
    guards = (Guard(position, slide.size) for slide, position in zip(window, positions, strict=True))
    return tuple(guard for guard in guards if not guard.always)
