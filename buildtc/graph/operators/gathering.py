"""Operators that read at indices which are data. An index out of range fails the call."""

from __future__ import annotations

from buildtc.artifacts.expressions import Expr, as_expr, same
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.places import replaced, strict_index
from buildtc.graph.views import Shape, View


def element_index(call: Call, f: Formula, data: View, wanted: View) -> tuple[Expr, ...]:
    """The formula's own index, with the entry for `axis` read from `wanted`."""
    dim = call.dim(call.attribute("axis", int, 0), data.rank)
    call.require(wanted.rank == data.rank, "the data and the indices need the same number of dimensions")
    for other in (other for other in range(data.rank) if other != dim):
        call.require(wanted.shape[other] <= data.shape[other], f"the indices exceed the data in dimension {other}")
    return f.index if 0 in f.shape else replaced(f.index, dim, f.index_from(f.read(wanted), data.shape[dim]))


def tuple_shape(call: Call, data: View, wanted: View, batch: int) -> Shape:
    """Of the slices that a tensor of index tuples addresses."""
    call.require(0 <= batch < min(data.rank, wanted.rank), "the data or the indices have too few dimensions")
    call.require(int(wanted.shape[-1]) <= data.rank - batch, "an index has more entries than the data has dimensions")
    for ours, theirs in zip(data.shape[:batch], wanted.shape, strict=False):
        call.require(same(ours, theirs), "the data and the indices must have the same batch dimensions")
    return (*wanted.shape[:-1], *data.shape[batch + int(wanted.shape[-1]) :])


def tuple_index(f: Formula, data: View, wanted: View, batch: int) -> list[Expr]:
    """For a formula of `tuple_shape`."""
    outer, sizes = f.index[: wanted.rank - 1], data.shape[batch : batch + int(wanted.shape[-1])]
    picks = [
        as_expr(0) if 0 in f.shape else f.index_from(f.read(wanted, [*outer, as_expr(entry)]), size)
        for entry, size in enumerate(sizes)
    ]
    return [*outer[:batch], *picks, *f.index[len(outer) :]]


@operator("GatherElements")
def gather_elements(call: Call) -> View:
    data, wanted = call.input(0), call.input(1)
    f = Formula(wanted.shape)
    return call.graph.compute(f, f.read(data, element_index(call, f, data, wanted)))


@operator("GatherND")
def gather_nd(call: Call) -> View:
    data, wanted, batch = call.input(0), call.input(1), call.attribute("batch_dims", int, 0)
    f = Formula(tuple_shape(call, data, wanted, batch))
    return call.graph.compute(f, f.read(data, tuple_index(f, data, wanted, batch)))


def reversed_prefixes(call: Call, x: View, lengths: View, time: int, batch: int) -> View:
    """Reverses the first `lengths[b]` steps of each sequence."""
    call.require(lengths.rank == 1, "the lengths must be a list")
    call.require(same(lengths.shape[0], x.shape[batch]), f"there must be {x.shape[batch]} lengths")
    if 0 in x.shape:
        return x
    f = Formula(x.shape)
    length = f.position(strict_index(f, f.read(lengths, [f.index[batch]]), x.shape[time] + 1))
    step = f.position(f.index[time])
    source = f.apply("pick", step, length, f.apply("sub", f.apply("sub", length, step), 1), step)
    return call.graph.compute(f, f.read(x, replaced(f.index, time, f.index_from(source, x.shape[time], False))))


@operator("ReverseSequence")
def reverse_sequence(call: Call) -> View:
    time, batch = call.attribute("time_axis", int, 0), call.attribute("batch_axis", int, 1)
    call.require({time, batch} == {0, 1} and call.input().rank >= 2, "time and batch must be the dimensions 0 and 1")
    return reversed_prefixes(call, call.input(0), call.input(1), time, batch)
