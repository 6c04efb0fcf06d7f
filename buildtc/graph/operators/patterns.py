"""Operators that repeat, regroup or mask elements by their positions."""

from __future__ import annotations

from math import isfinite

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import as_expr, same
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import check_size
from buildtc.graph.views import View, whole


@operator("Tile")
def tile(call: Call) -> View:
    x, repeats = call.input(), call.known_sizes(1)
    for holds in (len(repeats) == x.rank, *(count >= 0 for count in repeats)):
        call.require(holds, f"repeats must be {x.rank} counts")
    check_size(shape := [size * count for size, count in zip(x.shape, repeats, strict=True)])
    if 0 in shape:
        return call.graph.tensor(shape, x.dtype)
    sources = zip(whole(shape), x.shape, repeats, strict=True)
    return call.graph.affine(x).mapped(shape, [i if count == 1 else i % size for i, size, count in sources])


@operator("DepthToSpace", "SpaceToDepth")
def blocks(call: Call) -> View:
    x, side, mode = (
        call.graph.affine(call.input()),
        call.attribute("blocksize", int),
        call.attribute("mode", str, "DCR"),
    )
    call.require(x.rank == 4 and side > 0, "it needs 4 dimensions and a positive blocksize")
    call.require(mode in ("DCR", "CRD"), f"mode {mode!r} is unknown")
    batch, channels, height, width = x.shape
    if call.operation.op_type == "DepthToSpace":
        call.require(same(channels % side**2, 0), f"the channels must be a multiple of {side**2}")
        shape = [batch, channels // side**2, height * side, width * side]
        n, c, row, column = whole(shape)
        cell = row % side * side + column % side
        return x.mapped(
            shape, [n, cell * shape[1] + c if mode == "DCR" else c * side**2 + cell, row // side, column // side]
        )
    for size in (height, width):
        call.require(same(size % side, 0), f"the height and the width must be multiples of {side}")
    shape = [batch, channels * side**2, height // side, width // side]
    if 0 in shape:
        return call.graph.tensor(shape, x.dtype)
    n, c, row, column = whole(shape)
    cell, c = (c // channels, c % channels) if mode == "DCR" else (c % side**2, c // side**2)
    return x.mapped(shape, [n, c, row * side + cell // side, column * side + cell % side])


@operator("Trilu")
def trilu(call: Call) -> View:
    x, k = call.input(), call.optional(1) or call.graph.literal(0, "int64")
    call.require(x.rank >= 2 and k.size == 1, "it needs 2 or more dimensions, and k must be one number")
    f = Formula(x.shape)
    order = [f.read(k.reshaped([])), f.position(f.index[-1] - f.index[-2])]
    kept = f.apply("less_equal", *(order if call.attribute("upper", int, 1) else reversed(order)))
    return call.graph.compute(f, f.apply("select", kept, f.read(x), 0))


@operator("OneHot")
def one_hot(call: Call) -> View:
    wanted, values = call.input(0), call.input(2)
    call.require(call.input(1).size == 1 and values.shape == (2,), "depth must be one number, and values two")
    if is_float(call.input(1).dtype):
        call.require(isfinite(given := call.known(1).item()), "depth must be finite")
    depth = int(given) if is_float(call.input(1).dtype) else call.known_sizes(1)[0]
    call.require(depth >= 0, "depth must not be negative")
    dim = call.dim(call.attribute("axis", int, -1), wanted.rank + 1)
    f = Formula([*wanted.shape[:dim], depth, *wanted.shape[dim:]])
    index = f.cast(f.read(wanted, [*f.index[:dim], *f.index[dim + 1 :]]), "int64")
    if call.opset >= 11 and not wanted.dtype.startswith("uint"):
        index = f.apply("pick", index, 0, f.apply("add", index, f.position(depth)), index)
    off, on = (f.read(values, [as_expr(entry)]) for entry in range(2))
    return call.graph.compute(f, f.apply("select", f.apply("equal", index, f.position(f.index[dim])), on, off))
