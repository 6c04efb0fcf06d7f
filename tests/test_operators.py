"""Every operator but those with a window, against ONNX Runtime or the specification."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.layers import random_gemm
from support.nets import Net
from support.operator_cases import CASES, operator_case
from support.projects import REPOSITORY
from support.reference import check, seeds

from buildtc.graph.operators import OPERATORS
from buildtc.runtime import load


@pytest.mark.parametrize(("name", "opset"), CASES)
def test_operator(warm_project, name, opset):
    check(warm_project, operator_case(name, opset))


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
    check(warm_project, random_gemm(seed))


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
    table = [line for line in (REPOSITORY / "docs/operators.md").read_text().splitlines() if "| from " in line]
    assert {name for line in table for name in re.findall(r"`(\w+)`", line.split("|")[1])} >= set(OPERATORS)
