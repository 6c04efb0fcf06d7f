"""RNN, GRU and LSTM, unrolled over a fixed length. The inputs of all steps are multiplied at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from buildtc.artifacts.expressions import ZERO, Dim
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import OPERATORS, Call, operator
from buildtc.graph.operators.gathering import reversed_prefixes
from buildtc.graph.operators.linear import matrix_product
from buildtc.graph.operators.movement import joined
from buildtc.graph.operators.places import require_shape
from buildtc.graph.primitives import Graph
from buildtc.graph.structure import Operation
from buildtc.graph.views import View, whole

_MOST_STEPS = 1024
_Activation = Callable[[View], View]

# How many of alpha and beta each takes.
_PARAMETERS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


def _activate(call: Call, name: str, parameters: dict[str, float], clip: float | None, x: View) -> View:
    graph, alpha, beta = call.graph, parameters.get("alpha", 1.0), parameters.get("beta", float(name != "Affine"))
    if clip is not None:
        x = graph.apply("min", graph.apply("max", x, -clip), clip)
    if name == "Affine":
        return graph.apply("fma", x, alpha, beta)
    if name == "ScaledTanh":
        return graph.apply("mul", graph.apply("tanh", graph.apply("mul", x, beta)), alpha)
    call.require(name in OPERATORS, f"the activation {name} is not supported")
    result = OPERATORS[name](
        Call(graph, Operation(name, call.operation.name, ("",), ("",), parameters), call.opset, [x])
    )
    assert isinstance(result, View)
    return result


def _activations(call: Call, defaults: Sequence[str], directions: int) -> list[_Activation]:
    names = call.attribute("activations", tuple, tuple(defaults) * directions)
    call.require(len(names) >= len(defaults) * directions, f"it needs {len(defaults) * directions} activations")
    given = {key: list(call.attribute(f"activation_{key}", tuple, ())) for key in ("alpha", "beta")}
    call.require(all(isinstance(n, float) for n in given["alpha"] + given["beta"]), "alpha and beta must be floats")
    clip = call.attribute("clip", float) if "clip" in call.operation.attributes else None
    spelled = {name.lower(): name for name in _PARAMETERS}
    result: list[_Activation] = []
    for number, text in enumerate(names):
        call.require(str(text).lower() in spelled, f"the activation {text!r} is unknown")
        name = spelled[text.lower()]
        parameters = {key: given[key].pop(0) for key in list(given)[: _PARAMETERS[name]] if given[key]}
        # An LSTM's third is applied to the cell and not to a gate, and no implementation clips that.
        result.append(partial(_activate, call, name, parameters, None if number % len(defaults) == 2 else clip))
    return result


def _item(view: View, number: int) -> View:
    return view.mapped(view.shape[1:], [ZERO + number, *whole(view.shape[1:])])


@dataclass(frozen=True)
class _Cell:
    """One direction. A step takes the input's share of the gates and the state, and gives the next state."""

    graph: Graph
    size: int
    recurrence: View
    bias: View | None  # Of the recurrence, where it cannot be added to the input's share.
    peepholes: View | None
    activations: Sequence[_Activation]
    variant: bool  # linear_before_reset, or input_forget.

    def gates(self, view: View, first: int, count: int = 1) -> View:
        return view.sliced(view.rank - 1, first * self.size, count * self.size)

    def rnn(self, share: View, state: Sequence[View]) -> list[View]:
        return [self.activations[0](matrix_product(self.graph, state[0], self.recurrence, share))]

    def gru(self, share: View, state: Sequence[View]) -> list[View]:
        graph, (hidden,), (gate, squash), last = self.graph, state, self.activations, self.gates(self.recurrence, 2)
        both = gate(matrix_product(graph, hidden, self.gates(self.recurrence, 0, 2), self.gates(share, 0, 2)))
        keep, reset = self.gates(both, 0), self.gates(both, 1)
        if self.variant:
            new = graph.apply("fma", reset, matrix_product(graph, hidden, last, self.bias), self.gates(share, 2))
        else:
            new = matrix_product(graph, graph.apply("mul", reset, hidden), last, self.gates(share, 2))
        return [graph.apply("fma", graph.apply("sub", 1, keep), squash(new), graph.apply("mul", keep, hidden))]

    def lstm(self, share: View, state: Sequence[View]) -> list[View]:
        apply, (hidden, cell), (activate, squash, emit) = self.graph.apply, state, self.activations
        sums = matrix_product(self.graph, hidden, self.recurrence, share)

        def gate(number: int, seen: View) -> View:
            total = self.gates(sums, number)
            return activate(apply("fma", self.gates(self.peepholes, number), seen, total) if self.peepholes else total)

        take = gate(0, cell)
        keep = apply("sub", 1, take) if self.variant else gate(2, cell)
        cell = apply("fma", keep, cell, apply("mul", take, squash(self.gates(sums, 3))))
        return [apply("mul", gate(1, cell), emit(cell)), cell]


# The step, the number of gates, the number of states, the activations, and the attribute for the variant.
_KINDS = {
    "RNN": (_Cell.rnn, 1, 1, ["Tanh"], ""),
    "GRU": (_Cell.gru, 3, 1, ["Sigmoid", "Tanh"], "linear_before_reset"),
    "LSTM": (_Cell.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], "input_forget"),
}


def _stacked(graph: Graph, views: Sequence[View], dim: int = 0) -> View:
    views = [view.reshaped([*view.shape[:dim], 1, *view.shape[dim:]]) for view in views]
    return joined(graph, views, dim) if len(views) > 1 else views[0]


def _until(graph: Graph, lengths: View, history: View) -> tuple[View, View]:
    """The steps of each sequence with zeros after its end, and its last step."""
    f = Formula(history.shape)
    running = f.apply("less", f.position(f.index[0]), f.cast(f.read(lengths, f.index[1:2]), "int64"))
    steps = graph.compute(f, f.apply("select", running, f.read(history), 0))
    f = Formula(history.shape[1:])
    last = f.index_from(f.apply("sub", f.read(lengths, f.index[:1]), 1), history.shape[0], checked=False)
    return steps, graph.compute(f, f.read(steps, [last, *f.index]))


@operator(*_KINDS)
def recurrent(call: Call) -> list[View]:
    graph, x, weights, recurrence = call.graph, call.floats(0), call.input(1), call.input(2)
    step, gates, states, defaults, flag = _KINDS[call.operation.op_type]
    direction, variant = call.attribute("direction", str, "forward"), bool(flag and call.attribute(flag, int, 0))
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(direction, [])
    call.require(backwards, f"direction {direction!r} is unknown")
    call.require(x.rank == recurrence.rank == 3, "X and R need 3 dimensions")
    call.require(call.attribute("layout", int, 0) in (0, 1), "layout must be 0 or 1")
    order = [1, 0, 2] if call.attribute("layout", int, 0) else [0, 1, 2]
    x, size = x.transposed(order), call.attribute("hidden_size", int, int(recurrence.shape[2]))
    length, batch, count = int(x.shape[0]), x.shape[1], len(backwards)
    call.require(0 < length <= _MOST_STEPS, f"a sequence must have from 1 to {_MOST_STEPS} steps")
    zero = graph.literal(0, x.dtype)
    bias = call.optional(3) or zero.broadcast([count, 2 * gates * size])
    lengths, peepholes = call.optional(4), call.optional(7) if states == 2 else None
    state_shape = [(count, batch, size)[dim] for dim in order]
    starts = [call.optional(5 + number) or zero.broadcast(state_shape) for number in range(states)]
    shapes: list[tuple[str, View | None, Sequence[Dim]]] = [
        ("weights W", weights, [count, gates * size, x.shape[2]]),
        ("weights R", recurrence, [count, gates * size, size]),
        ("bias", bias, [count, 2 * gates * size]),
        ("peepholes", peepholes, [count, 3 * size]),
        ("lengths", lengths, [batch]),
        *(("initial state", start, state_shape) for start in starts),
    ]
    for name, view, shape in shapes:
        if view:
            require_shape(call, view, shape, name)
    activations = _activations(call, defaults, count)

    def turned(view: View) -> View:
        return reversed_prefixes(call, view, lengths, 0, 1) if lengths else view.sliced(0, length - 1, length, -1)

    results = []
    for number, backward in enumerate(backwards):
        first, second = (_item(bias, number).sliced(0, half * gates * size, gates * size) for half in range(2))
        apart = second.sliced(0, 2 * size, size) if gates == 3 and variant else None
        if apart:
            second = joined(graph, [second.sliced(0, 0, 2 * size), zero.broadcast([size])], 0)
        matrices = [_item(view, number).transposed([1, 0]) for view in (weights, recurrence)]
        shares = matrix_product(graph, x, matrices[0], graph.apply("add", first, second))
        if backward or lengths:  # Turning also checks the lengths.
            shares = turned(shares) if backward else turned(turned(shares))
        ours = activations[number * len(defaults) : (number + 1) * len(defaults)]
        cell = _Cell(graph, size, matrices[1], apart, peepholes and _item(peepholes, number), ours, variant)
        trail = [[_item(start.transposed(order), number) for start in starts]]
        for time in range(length):  # With the copy, all steps have the same kernels.
            trail.append(step(cell, graph.copy(_item(shares, time)), trail[-1]))
        histories = [_stacked(graph, views) for views in list(zip(*trail[1:], strict=True))[: states if lengths else 1]]
        finals: Sequence[View] = trail[-1]
        if lengths:
            histories, finals = map(list, zip(*(_until(graph, lengths, history) for history in histories), strict=True))
        results.append([turned(histories[0]) if backward else histories[0], *finals])
    steps, *last = zip(*results, strict=True)
    output = _stacked(graph, steps, 1)
    return [
        output.transposed([2, 0, 1, 3]) if order[0] else output,
        *(_stacked(graph, v).transposed(order) for v in last),
    ]
