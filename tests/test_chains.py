"""Chains of kernels that run depth first, in bands."""

import json
import zlib

import numpy as np
import pytest
from support.nets import Net
from support.reference import assert_close, build_in_process, check, onnxruntime_outputs, seeds

from buildtc.graph import chains
from buildtc.runtime import load


def steps(project, target="host"):
    """The ONNX nodes of each step that is a chain."""
    graph = json.loads(project.contents("net")[f"{target}/graph.json"])
    kernels = [node.get("attrs", {}).get("func_name", "") for node in graph["nodes"]]
    return [names for k, names in zip(kernels, graph["metadata"]["onnx_nodes"], strict=True) if k.startswith("chain")]


def inverted_residual(net, x, channels, wide, stride=1, kernel=3):
    y = net.Clip(net.conv(x, channels, wide), 0.0, 6.0)
    y = net.conv(y, wide, wide, (kernel, kernel), group=wide, pads=[kernel // 2] * 4, strides=[stride] * 2)
    y = net.conv(net.Clip(y, 0.0, 6.0), wide, channels)
    return net.Add(x, y) if stride == 1 else y


def attention(net, x, batch, tokens, heads, size):
    def split(order):
        projected = net.MatMul(x, net.weight(heads * size, heads * size))
        return net.Transpose(net.Reshape(projected, [batch, tokens, heads, size]), perm=order)

    scores = net.Div(net.MatMul(split([0, 2, 1, 3]), split([0, 2, 3, 1])), float(np.sqrt(size)))
    mixed = net.Transpose(net.MatMul(net.Softmax(scores), split([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return net.MatMul(net.Reshape(mixed, [batch, tokens, heads * size]), net.weight(heads * size, 8))


def test_a_wide_intermediate_never_reaches_the_workspace(warm_project):
    net = Net()
    x = inverted_residual(net, net.input(1, 16, 96, 100), 16, 96, stride=2)
    check(warm_project, net.model(net.GlobalAveragePool(x)), targets=("host", "avx2"))
    assert any({"Conv0", "Conv2", "Conv4"} <= set(names) for names in steps(warm_project))
    assert load("//:net").metadata.workspace_pools[0].shape[0] < 96 * 96 * 100 * 4 / 4


def test_attention_is_one_kernel(warm_project):
    net = Net()
    check(warm_project, net.model(attention(net, net.input(1, 203, 128), 1, 203, 8, 16)), targets=("host",))
    kinds = [[name.rstrip("0123456789") for name in names] for names in steps(warm_project)]
    assert any(names[-4:] == ["MatMul", "Div", "Softmax", "MatMul"] for names in kinds)


def test_a_tiny_model_is_left_alone(warm_project):
    net = Net()
    build_in_process(warm_project, net.model(inverted_residual(net, net.input(1, 8, 6, 6), 8, 16)))
    assert not steps(warm_project)


@pytest.fixture
def any_chain(monkeypatch):
    """Every possible chain and cut gets an arbitrary saving, so that small models meet all of them. The workers are
    forked from this process."""

    def arbitrary(cpu, stages, images, bands, nests):
        return len(stages) ** 2 * (1 + zlib.crc32(repr((stages, images, bands)).encode()) / 2**32)

    monkeypatch.setattr(chains, "saved_by_chain", arbitrary)


def random_layers(net, x, channels):
    """Each keeps a size of at least 1."""
    pick = net.random.choice
    for _ in range(net.random.integers(3, 7)):
        kind, filters = pick(9), int(pick([5, 16, 32, 48, 70]))
        kernel = tuple(map(int, pick([1, 2, 3, 3, 5], 2)))
        dilations = [int(pick([1, 1, 2])), 1]
        reach = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        before = [int(net.random.integers(n + 1)) for n in reach]
        window = {"pads": before + [n - b for n, b in zip(reach, before, strict=True)], "dilations": dilations}
        window["strides"] = list(map(int, pick([1, 1, 1, 2, 3], 2)))
        if kind < 2:
            x, channels = net.conv(x, channels, filters), filters
        elif kind < 4:
            x = net.conv(x, channels, channels, kernel, group=channels, **window)
        elif kind == 4:
            x, channels = net.conv(x, channels, filters, kernel, **window), filters
        elif kind == 5:
            x, channels = net.conv(x, channels, filters, (3, 3), pads=[1] * 4), filters
        elif kind == 6:
            pool = pick([net.MaxPool, net.AveragePool])
            x = pool(x, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=window["strides"])
        elif kind == 7:
            x = net.Pad(x, [0, 0, *pick(4, 2), 0, 0, *pick(4, 2)], 0.5)
        else:
            side = net.MaxPool(x, kernel_shape=[1, 1]) if pick(2) else net.conv(x, channels, channels)
            x, channels = net.Concat(net.conv(x, channels, filters), side, axis=1), channels + filters
        x = pick([net.Relu, net.Tanh, net.Identity, lambda x: net.Softmax(x, axis=1)], p=[0.4, 0.2, 0.3, 0.1])(x)
    return x


@pytest.mark.parametrize("seed", seeds(6, 200))
def test_any_chain_of_layers(project, any_chain, seed):
    net = Net(seed)
    batch, channels = (int(net.random.choice(sizes)) for sizes in ([1, 1, 2, 3], [3, 16, 32]))
    x = net.conv(net.input(batch, channels, *map(int, net.random.integers(8, 30, 2))), channels, 32)
    x = net.conv(x, 32, 32, (3, 3), group=32, pads=[1] * 4)
    check(project, net.model(random_layers(net, x, 32)), targets=[("host", "avx2", "sse")[seed % 3]])
    assert steps(project, ("host", "avx2", "sse")[seed % 3])


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_any_chain_of_attention(project, any_chain, seed):
    net = Net(seed)
    batch, tokens, heads, size = map(int, net.random.integers([1, 4, 1, 2], [4, 70, 5, 40]))
    x = attention(net, net.input(batch, tokens, heads * size), batch, tokens, heads, size)
    check(project, net.model(x), targets=["host"])
    assert steps(project)


@pytest.mark.parametrize("seed", seeds(2, 60))
def test_any_chain_with_run_time_sizes(project, any_chain, seed):
    net = Net(seed)
    x = net.conv(net.conv(net.input("n", 4, "h", "w"), 4, 32), 32, 32, (3, 3), group=32, pads=[1] * 4)
    model = net.model(random_layers(net, x, 32))
    build_in_process(project, model, attributes='dims = {"n": up_to(3), "h": up_to(40), "w": up_to(33)}')
    assert steps(project)
    for threads in (1, 3):
        loaded = load("//:net", threads=threads)
        for n, h, w in [(3, 40, 33), (1, 1, 1), *net.random.integers(1, [4, 41, 34], (3, 3))]:
            feeds = {"x": net.random.standard_normal((n, 4, h, w), np.float32)}
            assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def test_threads_that_take_each_others_bands_give_the_same_bits(warm_project):
    """With more threads than cores, most bands are taken out of turn, and must start with empty rings."""
    net = Net()
    x = inverted_residual(net, net.input(2, 16, 64, 64), 16, 96, kernel=5)
    build_in_process(warm_project, net.model(inverted_residual(net, x, 16, 96)))
    assert steps(warm_project)
    alone, crowd = (load("//:net", threads=threads) for threads in (1, 7))
    for _ in range(30):
        feeds = {"x": net.random.standard_normal((2, 16, 64, 64), np.float32)}
        np.testing.assert_array_equal(*(next(iter(model.run(feeds).values())) for model in (alone, crowd)))
