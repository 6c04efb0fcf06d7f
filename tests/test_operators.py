"""Every operator but those with a window, against ONNX Runtime or the specification."""

import random
import re

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.nets import Net
from support.projects import REPOSITORY
from support.reference import build_in_process, check, seeds

from buildtc.graph.operators import OPERATORS
from buildtc.runtime import load

UNARY = ["Relu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Exp", "Abs", "Neg", "LeakyRelu", "Reciprocal", "Sqrt"]

# Each takes the net and an input of shape [2, 3, 4, 5], and has the opsets to try.
CASES = {
    "arithmetic": (lambda n, x: n.Div(n.Sub(n.Mul(x, n.input(3, 1, 5)), n.weight(4, 1)), n.Add(n.Abs(x), 1.0)), 7, 19),
    "variadic": (lambda n, x: n.Sum(n.Max(x, n.input(5), 0.5), n.Min(x, n.weight(4, 5)), n.Sum(x)), 13),
    "prelu": (lambda n, x: n.PRelu(x, n.weight(3, 1, 1)), 9),
    "clip_attributes": (lambda n, x: n.Clip(x, min=-1.0), 10),
    "clip_inputs": (lambda n, x: n.Clip(n.Clip(x, "", 0.5), n.input()), 13),
    "clip_crossed": (lambda n, x: n.Clip(x, 1.0, -1.0), 13),
    "norm_alone": (lambda n, x: n.norm(x, 3), 9, 15),
    "softmax": (lambda n, x: [n.Softmax(x), n.Softmax(x, axis=2), n.Softmax(x, axis=0)], 11, 13),
    "reduce_attributes": (
        lambda n, x: [n.ReduceMean(x, axes=[0, -1]), n.ReduceMax(x), n.ReduceSum(x, axes=[1], keepdims=0)],
        11,
    ),
    "reduce_inputs": (lambda n, x: [n.ReduceMin(x, [2, 3], keepdims=0), n.ReduceSum(x, noop_with_empty_axes=1)], 18),
    "global_pools": (lambda n, x: [n.GlobalAveragePool(x), n.GlobalMaxPool(x)], 19),
    "reshape": (lambda n, x: [n.Reshape(x, [0, -1, 6]), n.Flatten(x, axis=-1), n.Flatten(x, axis=0)], 13),
    "reshape_transposed": (lambda n, x: n.Reshape(n.Transpose(n.Reshape(n.Transpose(x), [8, 15])), [10, 12]), 13),
    "squeeze_attributes": (lambda n, x: n.Squeeze(n.Unsqueeze(x, axes=[0, 3]), axes=[3]), 10),
    "squeeze_inputs": (lambda n, x: n.Squeeze(n.Unsqueeze(x, [-1, 1])), 13),
    "slice_attributes": (lambda n, x: n.Slice(x, starts=[1, -2], ends=[2, 1000]), 9),
    "slice_backwards": (lambda n, x: n.Slice(x, [-1, -100, 0], [-100, -100, 9], [3, 1, 2], [-2, -1, 3]), 13),
    "split_attributes": (lambda n, x: n.Split(x, axis=-1, split=[2, 3], outputs=2), 11),
    "split_uneven": (lambda n, x: n.Split(x, axis=3, num_outputs=3, outputs=3), 18),
    "concat": (lambda n, x: n.Concat(x, n.weight(2, 1, 4, 5), n.Slice(x, [0], [0], [1]), n.Relu(x), axis=1), 13),
    "gather": (lambda n, x: [n.Gather(x, np.int64(-1), axis=1), n.Gather(x, [[3, 2], [1, 0]], axis=2)], 13),
    "expand": (lambda n, x: n.Expand(n.Unsqueeze(x, [2]), [2, 1, 1, 3, 1, 1]), 13),
    "pad_attributes": (lambda n, x: n.Pad(x, pads=[0, 1, 2, 0, 1, 0, 0, 3], value=1.5), 10),
    "pad_crops": (lambda n, x: n.Pad(x, [-1, 2, 2, -2], 0.5, [2, 3]), 18),
    "pad_modes": (lambda n, x: [n.Pad(x, [0, 1, 3, 2, 1, 0, 1, 4], mode=m) for m in ("edge", "reflect", "wrap")], 19),
    "pass_through": (lambda n, x: [n.Dropout(n.Identity(x)), n.Cast(x, to=TensorProto.FLOAT), x], 7, 13),
    "constant_output": (
        lambda n, x: [n.Add(n.weight(3, 2), n.Constant(value_floats=[1.0, 2.0])), n.Exp(n.weight(4))],
        13,
    ),
    "filled": (
        lambda n, x: n.Add(x, n.ConstantOfShape(n.Shape(x, start=1), value=numpy_helper.from_array(np.float32([2])))),
        15,
    ),
    "shape_arithmetic": (lambda n, x: n.Reshape(x, n.Concat(halved(n, n.Gather(n.Shape(x), [1])), [-1], axis=0)), 13),
    "integer_division": (lambda n, x: n.Slice(x, n.Div([-7], [2]), [99], [3]), 13),
}


def halved(net, size):
    return net.Cast(net.Floor(net.Ceil(net.Div(net.Cast(size, to=TensorProto.FLOAT), 2.0))), to=TensorProto.INT64)


@pytest.mark.parametrize(("name", "opset"), [(name, opset) for name, (_, *opsets) in CASES.items() for opset in opsets])
def test_operator(warm_project, name, opset):
    net = Net(opset=opset)
    outputs = CASES[name][0](net, net.input(2, 3, 4, 5))
    check(warm_project, net.model(*([outputs] if isinstance(outputs, str) else outputs)))


def test_unary_operators(warm_project):
    net = Net()
    x = net.input(7, 45)
    check(warm_project, net.model(*(getattr(net, op_type)(x) for op_type in UNARY)))


@pytest.mark.parametrize("target", ["host", "sse"])
def test_functions_are_accurate_for_each_element_and_keep_nan(warm_project, target):
    sizes = np.concatenate([np.geomspace(1e-30, 200, 2000), np.linspace(0, 100, 2000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    net = Net()
    source = net.input(len(x))
    names = [net.Exp(source), net.Tanh(source), net.Sigmoid(source), net.Relu(source), net.Clip(source, 0.0, 6.0)]
    build_in_process(warm_project, net.model(*names), [target])
    outputs, wide = load("//:net").run({"x": x}), x.astype(np.float64)
    with np.errstate(over="ignore"):
        expected = [np.exp(wide), np.tanh(wide), 1 / (1 + np.exp(-wide)), np.maximum(wide, 0), wide.clip(0, 6)]
        for name, values in zip(names, expected, strict=True):
            np.testing.assert_allclose(outputs[name], values.astype(np.float32), rtol=1e-6, atol=1e-38, err_msg=name)


def test_softmax_of_masked_and_large_values(warm_project):
    net = Net()
    y = net.Softmax(net.input(2, 4))
    x = np.float32([[1e4, 1e4, -np.inf, -1e4], [-1e30, -1e30, -1e30, -1e30]])
    check(warm_project, net.model(y), {"x": x}, {y: [[0.5, 0.5, 0, 0], [0.25] * 4]})


@pytest.mark.parametrize("shape", [(1, 1, 1, 3_000_001), (1, 2, 1500, 1000)])
def test_long_sums_do_not_drift(warm_project, shape):
    net = Net()
    y = net.GlobalAveragePool(net.input(*shape))
    check(warm_project, net.model(y), {"x": np.full(shape, 0.1, np.float32)}, {y: np.full((*shape[:2], 1, 1), 0.1)})


@pytest.mark.parametrize("seed", seeds(15, 300))
def test_any_gemm(warm_project, seed):
    choose, net = random.Random(seed), Net(seed)
    m, n, k = (choose.choice([1, 1, 2, 7, 16, 33, 100, 257]) for _ in range(3))
    flips = {"transA": choose.randrange(2), "transB": choose.randrange(2)}
    shapes = [(m, k)[:: 1 - 2 * flips["transA"]], (k, n)[:: 1 - 2 * flips["transB"]]]
    shapes += choose.choice([[], [(n,)], [(m, 1)], [(m, n)], [()]])
    inputs = [choose.choice([net.input, net.weight])(*shape) for shape in shapes]
    y = net.Gemm(*inputs, alpha=choose.choice([1.0, 1.0, 0.5]), beta=choose.choice([1.0, 1.0, -2.0]), **flips)
    check(warm_project, net.model(net.norm(y, n) if choose.random() < 0.3 else y))


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [((20,), (20,)), ((3, 4, 20), (20,)), ((9,), (2, 9, 5)), ((2, 1, 5, 6), (3, 6, 18)), ((4, 1, 1), (4, 1, 9))],
)
def test_matmul_broadcasts(warm_project, left, right, constant):
    net = Net()
    check(warm_project, net.model(net.MatMul(net.input(*left), (net.weight if constant else net.input)(*right))))


def test_names_that_are_not_identifiers(warm_project):
    net = Net()
    a, b, c = (net.input(3, name=name) for name in ("a.b", "a_b", 'gpu_0/"data":0\n}'))
    check(warm_project, net.model(net.Mul(net.Sub(a, b), c, output="résultat-1")))


def test_weights_that_are_also_listed_as_inputs_are_weights(warm_project):
    net = Net(opset=8)
    model = net.model(net.MatMul(net.input(2, 5), net.weight(5, 3)))
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [5, 3]))
    check(warm_project, model)
    assert [info.name for info in load("//:net").metadata.inputs] == ["x"]


def test_nodes_out_of_order_unused_nodes_and_typed_fields(warm_project):
    net = Net()
    x = net.input(2, 3)
    model = net.model(net.Reshape(net.Relu(net.Add(x, "bias")), "shape"))
    model.graph.node.reverse()
    model.graph.node.append(helper.make_node("NonZero", [x], ["unused"]))
    model.graph.initializer.append(helper.make_tensor("bias", TensorProto.FLOAT, [3], [1, 2, 3]))
    model.graph.initializer.append(helper.make_tensor("shape", TensorProto.INT64, [1], [-1]))
    check(warm_project, model)


def test_the_manual_lists_every_operator():
    table = [line for line in (REPOSITORY / "docs/operators.md").read_text().splitlines() if line.startswith("|")]
    assert {name for line in table for name in re.findall(r"`(\w+)`", line.split("|")[1])} == set(OPERATORS)
