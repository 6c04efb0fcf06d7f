"""Whole graphs: fusion, layout, the memory plan, and the documents that describe them."""

import json
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.nets import Net, small_mobilenet
from support.random_graphs import random_graph
from support.reference import build_in_process, check, seeds
from support.rows import ROW_CASES

from buildtc.graph import memory


def document(project, name):
    return json.loads(project.out(f"net/host/{name}.json").read_text())


@pytest.mark.parametrize("seed", seeds(20, 400))
def test_random_graph(warm_project, seed):
    check(warm_project, random_graph(seed))


def test_norm_activation_and_residual_are_fused_into_their_convolution(warm_project):
    check(warm_project, small_mobilenet(), targets=["host", "avx2", "sse"])
    fused = [
        [name.rstrip("0123456789") for name in names]
        for names in document(warm_project, "graph")["metadata"]["onnx_nodes"]
    ]
    assert fused.count(["Conv", "BatchNormalization", "Clip"]) == 4
    assert fused.count(["Conv", "BatchNormalization", "Add"]) == 2


@pytest.mark.parametrize(("layer", "shape", "axis"), ROW_CASES)
def test_softmax_and_the_norms_are_one_kernel(warm_project, layer, shape, axis):
    net = Net()
    check(warm_project, net.model(layer(net, net.input(*shape), axis, shape[axis])))
    assert [node["op"] for node in document(warm_project, "graph")["nodes"]].count("tvm_op") == 1


def test_a_statistic_can_also_be_an_output(warm_project):
    net = Net()
    x = net.input(4, 20)
    mean = net.ReduceMean(x, [1])
    check(warm_project, net.model(net.Softmax(net.Sub(x, net.Relu(mean))), mean))


def test_views_and_concatenations_cost_no_kernel_of_their_own(warm_project):
    net = Net()
    x = net.conv(net.input(1, 4, 6, 6), 4, 16)
    left, right = net.Split(x, [6, 10], axis=1, outputs=2)
    joined = net.Concat(net.Relu(net.conv(left, 6, 20)), net.MaxPool(right, kernel_shape=[3, 3], pads=[1] * 4), axis=1)
    rows = net.Transpose(net.Reshape(joined, [1, 30, 36]), perm=[0, 2, 1])
    check(warm_project, net.model(net.MatMul(rows, net.weight(30, 5))))
    assert [node["op"] for node in document(warm_project, "graph")["nodes"]].count("tvm_op") == 3


def test_a_fused_value_can_also_be_an_output(warm_project):
    net = Net()
    c = net.conv(net.input(1, 8, 6, 6), 8, 8)
    normed = net.norm(c, 8)
    check(warm_project, net.model(net.Relu(normed), normed, c))


def test_one_weight_with_two_norms(warm_project):
    net = Net()
    x, shared = net.input(1, 8, 6, 6), net.Identity(net.weight(8, 8, 1, 1))
    check(warm_project, net.model(net.norm(net.Conv(net.norm(net.norm(net.Conv(x, shared), 8), 8), shared), 8)))


def test_a_long_chain_of_shared_values(warm_project):
    net = Net()
    x = net.input(3, 20)
    for _ in range(1200):
        x = net.Mul(net.Add(x, x), 0.5)
    check(warm_project, net.model(x), targets=["host"])


def test_graph_json_follows_the_graph_executor_schema(warm_project):
    build_in_process(warm_project, small_mobilenet())
    graph = document(warm_project, "graph")
    assert list(graph) == ["nodes", "arg_nodes", "heads", "node_row_ptr", "attrs", "metadata"]
    nodes = graph["nodes"]
    assert graph["arg_nodes"] == [number for number, node in enumerate(nodes) if node["op"] == "null"]
    assert {name: (tag, len(values)) for name, (tag, values) in graph["attrs"].items()} == {
        "dltype": ("list_str", len(nodes)),
        "shape": ("list_shape", len(nodes)),
        "storage_id": ("list_int", len(nodes)),
        "device_index": ("list_int", len(nodes)),
    }
    assert graph["attrs"]["shape"][1][graph["node_row_ptr"][graph["heads"][0][0]]] == [1, 10]
    storage = graph["attrs"]["storage_id"][1]
    assert len(set(storage)) < len(storage)
    for number, node in enumerate(nodes):
        assert all(source < number and storage[source] != storage[number] for source, _, _ in node["inputs"])
        if node["op"] == "tvm_op":
            assert list(node["attrs"]) == ["func_name", "num_inputs", "num_outputs", "flatten_data"]
            assert node["attrs"]["num_inputs"] == str(len(node["inputs"]))


def test_metadata_describes_the_ports_and_the_pools(warm_project):
    build_in_process(warm_project, small_mobilenet())
    metadata = document(warm_project, "metadata")
    assert list(metadata) == ["version", "inputs", "outputs", "workspace_pools", "constant_pools", "mod_name"]
    assert metadata["inputs"] == [{"name": "x", "shape": [1, 3, 20, 20], "dtype": "float32"}]
    assert metadata["workspace_pools"][0]["dtype"] == "uint8"
    end = 0
    for constant in metadata["constant_pools"]:
        assert constant["byte_offset"] >= end and constant["byte_offset"] % 64 == 0
        end = constant["byte_offset"] + constant["data_len"]
    assert 0 < end <= warm_project.out("net/host/weights.bin").stat().st_size


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4), st.integers(1, 500)), max_size=20))
def test_tensors_that_live_together_never_overlap(tensors):
    steps = [[n for n, (start, life, _) in enumerate(tensors) if step in (start, start + life)] for step in range(13)]
    offsets = memory.place(steps, {number: size for number, (_, _, size) in enumerate(tensors)})
    for (a, (a_start, a_life, a_size)), (b, (b_start, b_life, b_size)) in combinations(enumerate(tensors), 2):
        if a_start <= b_start + b_life and b_start <= a_start + a_life:
            assert offsets[a] + a_size <= offsets[b] or offsets[b] + b_size <= offsets[a]


def test_a_huge_table_made_from_nothing_is_left_to_a_kernel(warm_project):
    net = Net()
    build_in_process(warm_project, net.model(net.Resize(net.input(1, 1, 4), "", "", [1, 1, 2**26], mode="cubic")))
    assert sum(map(len, warm_project.contents("net").values())) < 2**20
