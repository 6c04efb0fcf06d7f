"""Control flow that the build can settle: a branch is chosen, and a loop is unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from buildtc.artifacts.expressions import same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.movement import joined
from buildtc.graph.structure import Body
from buildtc.graph.views import View

_MOST_ROUNDS = 1024


@operator("If")
def if_(call: Call) -> list[View]:
    call.typed(0, "bool")
    call.scalar(0)
    then, otherwise = call.attribute("then_branch", Body), call.attribute("else_branch", Body)
    return call.subgraph(then if call.known(0).item() else otherwise, [])


def _check_rounds(call: Call, rounds: int) -> None:
    call.require(rounds <= _MOST_ROUNDS, f"a loop is unrolled, and may have {_MOST_ROUNDS} rounds")


def _stacked(call: Call, views: Sequence[View], axis: int) -> View:
    shape = views[0].shape
    call.require({view.shape for view in views} == {shape}, "a scan output must keep its shape")
    dim = call.dim(axis, len(shape) + 1)
    return joined(call.graph, [view.reshaped([*shape[:dim], 1, *shape[dim:]]) for view in views], dim)


@operator("Scan")
def scan(call: Call) -> list[View]:
    call.require(call.opset >= 9, "Scan of opset 8 is not supported. Convert the model with onnx.version_converter")
    body, inputs, scanned = call.attribute("body", Body), call.inputs(), call.attribute("num_scan_inputs", int)
    kept = len(inputs) - scanned
    call.require(scanned > 0 and 0 <= kept <= len(body.outputs), "num_scan_inputs does not fit the inputs and outputs")
    state, sequences = inputs[:kept], []
    for view, (axis, backwards) in zip(inputs[kept:], _ways(call, "input", scanned), strict=True):
        dim = call.dim(axis, view.rank)
        view = view.transposed([dim, *(other for other in range(view.rank) if other != dim)])
        sequences.append(view.sliced(0, view.shape[0] - 1, view.shape[0], -1) if backwards else view)
    rounds = int(sequences[0].shape[0])
    _check_rounds(call, rounds)
    for view in sequences:
        call.require(same(view.shape[0], rounds), "the scan inputs must have one length")
    rows = []
    for number in range(rounds):
        results = call.subgraph(body, [*state, *(v.sliced(0, number, 1).reshaped(v.shape[1:]) for v in sequences)])
        state = results[:kept]
        rows.append(results[kept:])
    columns = zip(zip(*rows, strict=True), _ways(call, "output", len(body.outputs) - kept), strict=False)
    return [*state, *(_stacked(call, views[::-1] if back else views, axis) for views, (axis, back) in columns)]


def _ways(call: Call, side: str, length: int) -> list[tuple[int, int]]:
    axes, directions = (call.ints(f"scan_{side}_{name}", [0] * length) for name in ("axes", "directions"))
    call.require(len(axes) == len(directions) == length, f"there must be an axis and a direction for each scan {side}")
    return list(zip(axes, directions, strict=True))


@operator("Loop")
def loop(call: Call) -> list[View]:
    graph, body = call.graph, call.attribute("body", Body)
    state = [call.input(number) for number in range(2, len(call.operation.inputs))]
    call.require(len(body.outputs) > len(state), "the body has too few outputs")
    most = call.known(0).item() if call.optional(0) and call.scalar(0) else None
    tested = call.optional(1)
    condition, rows = tested or graph.literal(True, "bool"), []
    for number in count():
        if most is not None and number >= most:
            break
        if tested or most is None:
            value = graph.value(condition)
            call.require(value is not None and value.size == 1, "the number of rounds must be known during the build")
            if value is not None and not value.item():
                break
        _check_rounds(call, number + 1)
        condition, *results = call.subgraph(body, [graph.literal(number, "int64"), condition, *state])
        rows.append(results[len(state) :])
        state = results[: len(state)]
    return [*state, *(_stacked(call, views, 0) for views in zip(*rows, strict=True))]
