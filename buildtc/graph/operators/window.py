"""The geometry that convolution and pooling share: a window sliding over any number of dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildtc.artifacts.expressions import Dim, Expr, as_dim, bound, ceil_div, maximum, minimum, same
from buildtc.graph.operators.call import Call
from buildtc.graph.views import View
from buildtc.kernels.nest import Guard


@dataclass(frozen=True)
class Slide:
    """The window's movement along one dimension."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    outputs: Dim
    rounds_up: bool

    @property
    def overhang(self) -> Dim:
        """How far the last window reaches past the end, at most."""
        if not isinstance(self.size, int):
            return self.after
        last = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        return as_dim(maximum(last + 1 - self.size, 0))

    def trimmed(self) -> tuple[int, Slide]:
        """Without the taps that only ever meet padding, as those of a widely dilated window on a small image do.
        The number is that of the first tap that stays."""
        if not isinstance(self.before, int):
            return 0, self
        first = max(
            0,
            min(
                -(((bound(self.outputs) - 1) * self.stride - self.before) // self.dilation),
                self.before // self.dilation,
                self.taps - 1,
            ),
        )
        last = max(first, min((bound(self.size) - 1 + self.before) // self.dilation, self.taps - 1))
        after = as_dim(maximum(self.after - (self.taps - 1 - last) * self.dilation, 0))
        return first, replace(self, taps=last + 1 - first, before=self.before - first * self.dilation, after=after)

    def position(self, output: Expr, tap: Expr) -> Expr:
        """Negative, or `size` and more, in the padding."""
        return output * self.stride + tap * self.dilation - self.before


def kernel_of(call: Call, x: View, weights: View, bias: View | None) -> tuple[int, int, int, list[int]]:
    """A convolution's groups, filters, channels in a group and window, checked against each other."""
    groups = call.attribute("group", int, 1)
    call.require(x.rank >= 3 and weights.rank == x.rank, "the input and the weights need the same 3 or more dimensions")
    filters, depth, *kernel = map(int, weights.shape)
    call.require(groups > 0 and same(x.shape[1], depth * groups), f"the weights expect {depth * groups} input channels")
    call.require(filters % groups == 0, f"{filters} output channels do not divide into {groups} groups")
    call.require(list(call.ints("kernel_shape", kernel)) == kernel, "kernel_shape disagrees with the weights")
    call.require(not bias or bias.shape == (filters,), f"the bias must have shape [{filters}]")
    return groups, filters, depth, kernel


def steps(call: Call, rank: int, kernel: Sequence[Dim]) -> tuple[Sequence[int], Sequence[int], Sequence[int], str]:
    """The attributes strides, dilations, pads and auto_pad, checked."""
    strides, dilations = call.ints("strides", [1] * rank), call.ints("dilations", [1] * rank)
    pads, auto_pad = call.ints("pads", [0] * 2 * rank), call.attribute("auto_pad", str, "NOTSET")
    call.require(
        len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank,
        f"kernel_shape, strides, dilations and pads must describe {rank} spatial dimensions",
    )
    call.require(
        all(0 < int(n) < 2**31 for n in (*kernel, *strides, *dilations)), "the window's sizes must be positive"
    )
    call.require(all(0 <= pad < 2**31 for pad in pads), "pads must not be negative")
    call.require(auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {auto_pad!r} is unknown")
    return strides, dilations, [0] * 2 * rank if auto_pad == "VALID" else pads, auto_pad


def slides(call: Call, sizes: Sequence[Dim], kernel: Sequence[Dim], ceil_mode: bool = False) -> list[Slide]:
    rank = len(sizes)
    strides, dilations, pads, auto_pad = steps(call, rank, kernel)
    result = []
    for dim, (size, taps, stride, dilation) in enumerate(zip(sizes, map(int, kernel), strides, dilations, strict=True)):
        reach = (taps - 1) * dilation + 1
        before: Dim = pads[dim]
        after: Dim = pads[rank + dim]
        outputs = (size + before + after - reach) // stride + 1
        if auto_pad.startswith("SAME"):
            outputs = ceil_div(size, stride)
            total = maximum((outputs - 1) * stride + reach - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        elif ceil_mode and auto_pad != "VALID":  # Rounding up adds a window, unless it would start in the padding.
            rounded = ceil_div(size + before + after - reach, stride) + 1
            outputs = maximum(minimum(rounded, ceil_div(size + before, stride)), rounded - 1)
        call.require(outputs > 0, f"a window of {reach} does not fit a padded size of {size + before + after}")
        result.append(Slide(size, taps, stride, dilation, as_dim(before), as_dim(after), as_dim(outputs), ceil_mode))
    return result


def inside(window: Sequence[Slide], positions: Sequence[Expr]) -> tuple[Guard, ...]:
    guards = (
        Guard(i, s.size) for s, i in zip(window, positions, strict=True) if s.before != 0 or s.after != 0 or s.rounds_up
    )
    return tuple(guard for guard in guards if not guard.always)
