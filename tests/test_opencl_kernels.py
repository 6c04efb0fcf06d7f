"""The GPU schedules, as OpenCL C: small kernels under Oclgrind, and whole models on PoCL."""

import json

import numpy as np
import pytest
from support.layers import random_convolution, random_gemm, random_pooling
from support.nets import Net, small_mobilenet
from support.opencl import (
    BUFFERS,
    LOADS,
    OCLGRIND,
    POCL,
    TEXTURES,
    any_device,
    check_opencl,
    device_number,
    small,
    target,
)
from support.operator_cases import CASES, operator_case
from support.random_graphs import random_graph
from support.reference import build_in_process, seeds
from support.rows import ROW_CASES

from buildtc.kernels.gpu.blocks import load_only_planes
from buildtc.runtime import opencl_device
from buildtc.runtime.opencl_graph import DeviceGraph


@pytest.fixture
def simulate(warm_project, reports):
    def check(model, targets=(BUFFERS, TEXTURES)):
        results = check_opencl(warm_project, model, OCLGRIND, targets)
        assert not reports()
        return results

    return check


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
