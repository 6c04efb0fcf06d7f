"""Operators that undo a sliding window: each input spreads over a window of the output, and overlaps add up.

Every output gathers only the taps that reach it, so nothing is multiplied by an inserted zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd

from buildtc.artifacts.expressions import Dim, Expr, as_dim, dot, product, same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.contraction import Term, contracted
from buildtc.graph.operators.window import Slide, slides, steps
from buildtc.graph.primitives import check_size
from buildtc.graph.views import View, row_major, whole
from buildtc.kernels.nest import Access, Axis, Guard, Reduction

_Reader = Callable[[Expr, Expr, Expr, list[Expr]], Access]  # Of a batch, a channel, a tap and a window's place.


def _overlapped(call: Call, leading: Sequence[Dim], window: Sequence[Slide], read: _Reader, bias: View | None) -> View:
    """`window` is that of the convolution which would take the result back to the input."""
    shape = [*leading, *(slide.size for slide in window)]
    batch, channel, *spatial = whole(shape)
    axes, taps, places, guards = [], [], [], []
    for dim, (slide, output) in enumerate(zip(window, spatial, strict=True)):
        # This solves place * stride + tap * dilation = output + before. Its solutions are evenly spaced.
        common = gcd(slide.stride, slide.dilation)
        stride, dilation, target = slide.stride // common, slide.dilation // common, output + slide.before
        axes.append(Axis(f"r{dim}", -(-slide.taps // stride)))
        first = target // common * pow(dilation, -1, stride) % stride
        taps.append(first + axes[-1].index * stride)
        start = target // slide.stride if dilation == 1 else (target // common - first * dilation) // stride
        places.append(start - axes[-1].index * dilation)
        guards += [Guard(places[-1], slide.outputs)] + [Guard(target % common, 1)] * (common > 1)
        guards += [Guard(taps[-1], slide.taps)] * bool(slide.taps % stride)
    data = read(batch, channel, dot(taps, row_major([slide.taps for slide in window])), places)
    open_guards = tuple(guard for guard in guards if not guard.always)
    reduction = Reduction("add", tuple(axes), (data,), open_guards, bias.at([channel]) if bias else None)
    return call.graph.reduce(shape, call.input().dtype, reduction, channel=1, windowed=True)


def _spreads(call: Call, sizes: Sequence[Dim], kernel: Sequence[int]) -> list[Slide]:
    rank = len(sizes)
    strides, dilations, pads, auto_pad = steps(call, rank, kernel)
    extra, wanted = call.ints("output_padding", [0] * rank), call.ints("output_shape", [])
    call.require(len(extra) == rank and min(extra) >= 0, f"output_padding must be {rank} sizes")
    call.require(len(wanted) in (0, rank, rank + 2), f"output_shape must be {rank} sizes")
    window = []
    for dim, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        full = (size - 1) * stride + (taps - 1) * dilation + 1 + extra[dim]
        before: Dim = pads[dim]
        output = full - before - pads[rank + dim]
        if wanted or auto_pad.startswith("SAME"):
            output = wanted[dim - rank] if wanted else size * stride
            before = as_dim((full - output + (auto_pad != "SAME_UPPER")) // 2)
            call.require(before >= 0, "the output would need a negative pad at its start. Give pads and output_padding")
        call.require(output > 0, "the pads leave nothing of the output")
        window.append(Slide(as_dim(output), taps, stride, dilation, before, full - before - output, size, False))
    return window


@operator("ConvTranspose")
def conv_transpose(call: Call) -> View:
    graph, x, weights, bias = call.graph, call.floats(0), call.input(1), call.optional(2)
    groups = call.attribute("group", int, 1)
    call.require(x.rank >= 3 and weights.rank == x.rank, "the input and the weights need the same 3 or more dimensions")
    channels, members, *kernel = map(int, weights.shape)
    call.require(same(x.shape[1], channels), f"the weights expect {channels} input channels")
    call.require(groups > 0 and channels % groups == 0, f"{channels} channels do not divide into {groups} groups")
    call.require(list(call.ints("kernel_shape", kernel)) == kernel, "kernel_shape disagrees with the weights")
    call.require(not bias or bias.shape == (groups * members,), f"the bias must have shape [{groups * members}]")
    window, spatial, count = _spreads(call, x.shape[2:], kernel), range(x.rank - 2), product(kernel)

    data = Term(x.reshaped([x.shape[0], groups, channels // groups, *x.shape[2:]]), ["batch", "group", "in", *spatial])
    weights = weights.reshaped([groups, channels // groups, members, count]).transposed([0, 1, 3, 2])
    # One group's taps and filters are the columns of one matrix.
    columns = [1, count * members] if groups == 1 else [count, members]
    matrix = Term(graph.copy(weights).reshaped([*weights.shape[:2], *columns]), ["group", "in", "tap", "member"])
    products = contracted(graph, data, matrix, ["batch", *spatial, "tap", "group", "member"])

    def read(batch: Expr, channel: Expr, tap: Expr, places: list[Expr]) -> Access:
        if groups == 1:
            return products.at([batch, *places, tap * 0, tap * 0, tap * members + channel])
        return products.at([batch, *places, tap, channel // (members or 1), channel % (members or 1)])

    return _overlapped(call, [x.shape[0], groups * members], window, read, bias)


@operator("Col2Im")
def col2im(call: Call) -> View:
    x, image, kernel = call.numbers(), call.known_sizes(1), call.known_ints(2)
    check_size([1, 1, *image])
    window, count = slides(call, image, kernel), product(kernel)
    places = [slide.outputs for slide in window]
    call.require(x.rank == 3 and x.shape[1] % count == 0, f"the input must be [batch, channels * {count}, blocks]")
    call.require(same(x.shape[2], product(places)), f"the image has {product(places)} blocks")
    leading = [x.shape[0], x.shape[1] // count]
    blocks = call.graph.copy(x.reshaped([*leading, count, *places]))
    return _overlapped(call, leading, window, lambda n, c, tap, place: blocks.at([n, c, tap, *place]), None)
