"""On a GPU, a contraction computes the left factor that only it reads, where that is cheaper than a launch."""

import json
import random

import numpy as np
import pytest
from support.cuda.builds import PtxBuild, assembled, ptx_target
from support.nets import Net
from support.opencl import ALL_TEXTURES, BUFFERS, LOADS, OCLGRIND, any_device, check_opencl, device_number, target
from support.reference import assert_close, build_in_process, onnxruntime_outputs, random_feeds, seeds

from buildtc.runtime import load


def kernels(project, name):
    """The ONNX nodes of each launch."""
    graph = json.loads(project.out(f"net/{name}/graph.json").read_text())
    return [names for names in graph["metadata"]["onnx_nodes"] if names]


def separable(shape=(1, 8, 6, 8), filters=12, also_output=False):
    """Conv0 to Conv3: pointwise, depthwise with Relu2, and pointwise."""
    net = Net()
    x = net.conv(net.input(*shape), shape[1], shape[1])
    y = net.Relu(net.conv(x, shape[1], shape[1], (3, 3), group=shape[1], pads=[1] * 4))
    return net.model(net.conv(y, shape[1], filters), *[y] * also_output)


def random_pair(seed):
    """A window or a gate, and then a convolution."""
    choose, net = random.Random(seed), Net(seed)
    channels, sides = choose.choice([4, 6, 8, 20]), [choose.choice([3, 4, 7, 8]) for _ in range(2)]
    x = net.conv(net.input(choose.choice([1, 2]), 2, *sides), 2, channels)
    side, strides = choose.choice([2, 3, 3, 5]), [choose.choice([1, 1, 2])] * 2
    window = {"pads": [side // 2] * 4, "strides": strides}
    y = choose.choice(
        [
            lambda: net.HardSwish(net.conv(x, channels, channels, (side, side), group=channels, **window)),
            lambda: net.conv(x, channels, channels, (side, side), group=channels, **window),
            lambda: net.MaxPool(x, kernel_shape=[side] * 2, **window),
            lambda: net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))),
        ]
    )()
    after = choose.choice([{}, {}, {}, {"strides": [2, 1]}, {"kernel": (3, 3), "pads": [1] * 4}])
    return net.model(net.Relu(net.conv(y, channels, choose.choice([5, 8, 24]), **after)))


@pytest.mark.parametrize("seed", seeds(2, 60))
def test_any_pair(warm_project, reports, seed):
    model = random_pair(seed)
    check_opencl(warm_project, model, OCLGRIND, [any_device(seed)])
    assert not reports()
    build = PtxBuild(warm_project, model, [ptx_target("gpu", ("sm_80", "sm_50")[seed % 2], loads=LOADS[seed // 2 % 4])])
    assembled(build.folder / "gpu/kernels.ptx")
    runner = build.on_host("gpu")
    assert_close(runner.run(feeds := random_feeds(runner)), onnxruntime_outputs(model, feeds))


def test_a_depthwise_convolution_joins_its_only_reader_with_every_way_of_loading(warm_project, reports):
    targets = [target(f"t{number}", ALL_TEXTURES, loads=loads) for number, loads in enumerate(LOADS)]
    results = check_opencl(warm_project, separable(), OCLGRIND, targets)
    assert not reports()
    assert len({outputs["Conv3_0"].tobytes() for outputs in results}) == 1
    assert all(["Conv1", "Relu2", "Conv3"] in kernels(warm_project, f"t{number}") for number in range(len(LOADS)))


@pytest.mark.parametrize(
    ("model", "rules"),
    [
        (separable(also_output=True), BUFFERS),
        (separable((1, 256, 7, 7), 2048), BUFFERS),
        (separable(), target("buffers", {"overrides": {"Conv1": "texture", "Conv3": "global"}})),
    ],
    ids=["read elsewhere", "recomputed too often", "overridden"],
)
def test_when_it_stays_apart(warm_project, model, rules):
    build_in_process(warm_project, model, [rules])
    assert ["Conv1", "Relu2"] in kernels(warm_project, "buffers")


def test_run_time_sizes(warm_project, reports):
    model = separable(("batch", 8, "height", "width"))
    dims = 'dims = {"batch": up_to(2), "height": up_to(7), "width": up_to(8)}'
    build_in_process(warm_project, model, [BUFFERS], dims)
    assert ["Conv1", "Relu2", "Conv3"] in kernels(warm_project, "buffers")
    with load("//:net", target="buffers", device=device_number(OCLGRIND)) as loaded:
        for shape in ((1, 8, 1, 1), (2, 8, 3, 5), (2, 8, 7, 8)):
            feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
            assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))
    assert not reports()


def test_a_window_whose_stride_is_a_run_time_size_that_may_be_zero(warm_project, reports):
    net = Net()
    x = net.conv(net.input(1, 8, 6, "width"), 8, 8, (1, 3))
    model = net.model(net.conv(net.conv(x, 8, 8, (3, 1), group=8), 8, 12))
    build_in_process(warm_project, model, [BUFFERS], 'dims = {"width": up_to(8)}')
    with load("//:net", target="buffers", device=device_number(OCLGRIND)) as loaded:
        for width in (3, 8):
            feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, 6, width), np.float32)}
            assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))
    assert not reports()
