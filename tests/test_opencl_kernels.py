"""The GPU schedules, as OpenCL C: small kernels under Oclgrind, and whole models on PoCL."""

import itertools
import json
import math
import random

import numpy as np
import onnx
import pytest
from support.layers import random_convolution, random_gemm, random_pooling
from support.nets import Net, small_mobilenet
from support.opencl import ALL_TEXTURES, BUFFERS, OCLGRIND, POCL, TEXTURES, check_opencl, device_number, target
from support.operator_cases import CASES, operator_case
from support.random_graphs import random_graph
from support.reference import build_in_process, seeds
from support.rows import ROW_CASES

from buildtc.kernels.gpu.choices import load_only_planes
from buildtc.runtime import opencl_device
from buildtc.runtime.opencl_graph import DeviceGraph

FLOWS = ("main_flow_only", "load_flow_only")
LOADS = [{"lhs": lhs, "rhs": rhs} for lhs in FLOWS for rhs in FLOWS]


@pytest.fixture
def reports(monkeypatch, capfd):
    """What Oclgrind has reported since the last call. It prints its reports, and still succeeds."""
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")
    monkeypatch.setenv("OCLGRIND_UNIFORM_WRITES", "1")
    monkeypatch.setenv("OCLGRIND_MAX_ERRORS", str(2**30))  # It counts over the whole process, and then goes quiet.
    monkeypatch.setenv("OCLGRIND_NUM_THREADS", "1")
    return lambda: capfd.readouterr().err


@pytest.fixture
def simulate(warm_project, reports):
    def check(model, targets=(BUFFERS, TEXTURES)):
        results = check_opencl(warm_project, model, OCLGRIND, targets)
        assert not reports()
        return results

    return check


def small(generator, seed):
    """The first of a seed's models that a simulator gets through quickly."""
    for model in map(generator, itertools.count(seed * 1000)):
        graph = onnx.shape_inference.infer_shapes(model).graph
        sizes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in (*graph.input, *graph.output)]
        if max(map(math.prod, sizes + [tensor.dims for tensor in graph.initializer])) < 1500:
            return model


def any_device(seed):
    """A target with seeded limits, load specialisation and scopes."""
    choose = random.Random(seed)
    plane = choose.choice([4, 16, 32])
    limits = {
        "max_work_group_size": plane * choose.choice([2, 3, 8]),
        "local_memory": choose.choice([0, 2048, 32768, 32768]),
    }
    policy = choose.choice([None, ALL_TEXTURES, ALL_TEXTURES, {"activations": "global.texture-nhwc"}])
    return target(
        "any", policy, plane_size=plane, loads=choose.choice(LOADS), max_image_size=choose.choice([24, 8192]), **limits
    )


@pytest.mark.parametrize("generator", [random_convolution, random_pooling, random_gemm, random_graph])
@pytest.mark.parametrize("seed", seeds(3, 30))
def test_any_small_model_on_any_device(simulate, generator, seed):
    simulate(small(generator, seed), [any_device(f"{generator.__name__}{seed}")])


@pytest.mark.parametrize(("name", "opset"), CASES)
def test_operator(simulate, name, opset):
    simulate(operator_case(name, opset), [TEXTURES])


@pytest.mark.parametrize("length", [64, 301])
def test_reductions_that_threads_share(simulate, length):
    net = Net()
    x = net.input(3, length, 4)
    rows = net.Relu(net.input(3, length))
    outputs = [
        net.Softmax(rows),
        net.Tanh(net.ReduceMean(x, [1])),
        net.ReduceMin(x),
        net.MatMul(rows, net.weight(length)),
    ]
    simulate(net.model(*outputs))


@pytest.mark.parametrize(("layer", "shape", "axis"), ROW_CASES)
def test_softmax_and_the_norms(simulate, layer, shape, axis):
    net = Net()
    simulate(net.model(net.Transpose(layer(net, net.input(*shape), axis, shape[axis]))))


def test_every_load_specialisation_gives_the_same_numbers_from_different_kernels(warm_project, simulate):
    net = Net()
    model = net.model(net.conv(net.Relu(net.conv(net.input(1, 3, 6, 7), 3, 12)), 12, 20, (3, 3), pads=[1] * 4))
    results = simulate(model, [target(f"t{number}", loads=loads) for number, loads in enumerate(LOADS)])
    for outputs in results[1:]:
        for name, array in outputs.items():
            np.testing.assert_array_equal(array, results[0][name])
    assert len({warm_project.out(f"net/t{number}/kernels.cl").read_text() for number in range(4)}) == 4
    graphs = [json.loads(warm_project.out(f"net/t{number}/graph.json").read_text()) for number in range(4)]
    plain, *specialised = (graph["metadata"]["launches"][-2]["threads"] for graph in graphs)
    assert all(threads > plain for threads in specialised)


@pytest.mark.parametrize(
    ("useful", "compute", "planes"), [(8, 4, 4), (8, 3, 4), (8, 6, 8), (6, 4, 3), (7, 2, 1), (1, 8, 1)]
)
def test_load_only_planes_are_the_nearest_divisor(useful, compute, planes):
    assert load_only_planes(useful, compute) == planes


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [("barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"), ("(operand1 + ", "(operand1 + 400 + ", "Invalid read")],
)
def test_the_simulator_does_report_faults(warm_project, reports, old, new, report):
    net = Net()
    build_in_process(warm_project, net.model(net.MatMul(net.input(16, 32), net.weight(32, 16))), [BUFFERS])
    device = opencl_device.devices()[device_number(OCLGRIND)]
    graph = DeviceGraph(device, warm_project.out("net/buffers/graph.json").read_bytes(), {})
    graph.use(warm_project.out("net/buffers/kernels.cl").read_text().replace(old, new), "")
    graph.run({})
    graph.queue.finish()
    assert report in reports()


@pytest.mark.parametrize("rules", [BUFFERS, TEXTURES], ids=["buffers", "textures"])
def test_a_whole_model_on_pocl(warm_project, rules):
    check_opencl(warm_project, small_mobilenet(width=40), POCL, [rules])


@pytest.mark.long
@pytest.mark.parametrize("generator", [random_convolution, random_gemm])
@pytest.mark.parametrize("seed", range(10))
def test_any_layer_on_pocl(warm_project, generator, seed):
    check_opencl(warm_project, generator(seed), POCL, [any_device(seed)])


def test_one_element_of_a_pixel_chosen_by_a_remainder(warm_project):
    net = Net()
    model = net.model(net.ConvTranspose(net.input(1, 1, 1, 1), net.weight(1, 3, 3, 3), strides=[2, 2]))
    check_opencl(warm_project, model, OCLGRIND, [TEXTURES])
