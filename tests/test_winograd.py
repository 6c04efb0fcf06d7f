"""3x3 convolutions by Winograd's minimal filtering."""

import json

import numpy as np
import pytest
from support.nets import Net
from support.reference import assert_close, build_in_process, check, onnxruntime_outputs, seeds

from buildtc.graph import winograd
from buildtc.runtime import load


def weights_per_tap(project, channels, filters):
    """36 for tiles of 4x4, 16 for 2x2, and 9 for a direct convolution."""
    pools = json.loads(project.contents("net")["host/metadata.json"])["constant_pools"]
    return max(pool["data_len"] for pool in pools) // (4 * channels * filters)


@pytest.mark.parametrize(
    ("channels", "filters", "side", "attributes", "wanted"),
    [
        (64, 64, 28, {}, 36),
        (384, 384, 6, {}, 16),
        (256, 192, 2, {}, 9),  # Reading larger weights would take longer than the arithmetic.
        (2, 64, 28, {}, 9),
        (16, 16, 400, {}, 9),  # The transformed image would go through main memory.
        (64, 48, 28, {"strides": [2, 1]}, 9),
        (64, 48, 28, {"dilations": [1, 2]}, 9),
    ],
)
def test_it_is_used_where_it_wins(warm_project, channels, filters, side, attributes, wanted):
    net = Net()
    x = net.conv(net.input(1, channels, side, side), channels, filters, (3, 3), pads=[1] * 4, **attributes)
    check(warm_project, net.model(x), targets=['cpu_target(name = "host", cpu = "x86-64-v3")'])
    assert weights_per_tap(warm_project, channels, filters) == wanted


def force(monkeypatch, tile):
    """The workers are forked from this process."""
    monkeypatch.setattr(winograd, "winograd_tile", lambda *_: (tile, False))


@pytest.mark.parametrize("seed", seeds(4, 120))
def test_any_shape(project, monkeypatch, seed):
    force(monkeypatch, (2, 4)[seed % 2])
    net = Net(seed)
    batch, channels, filters, *sizes = map(int, net.random.integers([1, 2, 2, 4, 4], [4, 70, 70, 24, 24]))
    x = net.input(batch, channels, *sizes)
    y = net.norm(net.conv(x, channels, filters, (3, 3), pads=list(map(int, net.random.integers(0, 3, 4)))), filters)
    z = net.Conv(net.Relu(y), net.weight(filters, filters, 3, 3), pads=[1] * 4)
    check(project, net.model(net.Add(z, y)), targets=("host", "sse")[: 1 + seed // 2 % 2])
    weights = len(project.contents("net")["host/weights.bin"]) // 4
    assert weights >= (16, 36)[seed % 2] * filters * (channels + filters)


def test_run_time_sizes(project, monkeypatch):
    force(monkeypatch, 4)
    net = Net()
    model = net.model(net.Relu(net.conv(net.input("n", 20, "h", "w"), 20, 16, (3, 3), pads=[1] * 4)))
    build_in_process(project, model, attributes='dims = {"n": up_to(2), "h": up_to(30), "w": up_to(21)}')
    assert weights_per_tap(project, 20, 16) == 36
    loaded = load("//:net")
    for n, h, w in [(2, 30, 21), *((1, h, w) for h in range(1, 9) for w in range(1, 9))]:
        feeds = {"x": net.random.standard_normal((n, 20, h, w), np.float32)}
        assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("tile", [2, 4])
def test_run_time_sizes_of_at_most_one_tile(project, monkeypatch, tile):
    force(monkeypatch, tile)
    net = Net()
    model = net.model(net.conv(net.input(1, 4, "h", "w"), 4, 4, (3, 3), pads=[1] * 4))
    build_in_process(project, model, attributes=f'dims = {{"h": up_to({tile}), "w": up_to({tile})}}')
    loaded = load("//:net")
    for h, w in np.ndindex(tile, tile):
        feeds = {"x": net.random.standard_normal((1, 4, h + 1, w + 1), np.float32)}
        assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def test_weights_that_a_run_time_size_selects(warm_project):
    net = Net()
    x = net.input("n", 64, 28, 28)
    first = net.Gather(net.Shape(x), [0])
    model = net.model(net.Conv(x, net.Slice(net.weight(66, 64, 3, 3), first, net.Add(first, [64]), [0])))
    build_in_process(warm_project, model, attributes='dims = {"n": up_to(2)}')
    for n in (1, 2):
        feeds = {"x": net.random.standard_normal((n, 64, 28, 28), np.float32)}
        assert_close(load("//:net").run(feeds), onnxruntime_outputs(model, feeds))


def test_broadcast_weights_stay_small(warm_project):
    net = Net()
    weights = net.Expand(net.weight(1, 1, 3, 3), [1400, 1400, 3, 3])
    build_in_process(warm_project, net.model(net.Conv(net.input(1, 1400, 34, 34), weights)))
    assert weights_per_tap(warm_project, 1400, 1400) == 0


def test_a_layer_too_large_to_transform_stays_direct(warm_project):
    net = Net()
    model = net.model(net.conv(net.input("n", 64, 58, 58), 64, 64, (3, 3)))
    build_in_process(warm_project, model, attributes='dims = {"n": up_to(8000)}')
    assert weights_per_tap(warm_project, 64, 64) == 9


@pytest.mark.parametrize(
    "decide",
    [
        lambda net, count: net.Where(net.Equal(count, 0.0), 0.0, 1.0),
        lambda net, count: net.Sign(net.MaxPool(count, kernel_shape=[2, 2])),
        lambda net, count: net.Floor(net.Div(count, 64.0)),
    ],
    ids=["equal", "sign", "floor"],
)
def test_a_count_of_a_mask_that_decides_something_is_exact(warm_project, decide):
    """As in a partial convolution."""
    net, mask = Net(), np.ones((1, 64, 32, 32), np.float32)
    mask[:, :, 5:18, 7:22] = 0
    count = net.Conv(net.input(*mask.shape), np.ones((64, 64, 3, 3), np.float32), pads=[1] * 4)
    check(warm_project, net.model(decide(net, count)), {"x": mask}, targets=["host"])


def test_activations_and_upsampling_keep_the_large_tile(warm_project):
    net = Net()
    x = net.LeakyRelu(net.HardSwish(net.conv(net.input(1, 64, 28, 28), 64, 64, (3, 3), pads=[1] * 4)))
    x = net.Resize(net.Clip(x, 0.0, 6.0), "", np.array([1, 1, 2, 2], np.float32), mode="linear")
    build_in_process(warm_project, net.model(net.Softmax(x, axis=1)))
    assert weights_per_tap(warm_project, 64, 64) == 36


def test_a_deep_stack_on_pixel_values_stays_within_the_tolerance(warm_project):
    net = Net()
    x = net.input(1, 64, 16, 16)
    for _ in range(12):
        x = net.Relu(net.conv(x, 64, 64, (3, 3), pads=[1] * 4))
    feeds = {"x": net.random.uniform(200, 255, (1, 64, 16, 16)).astype(np.float32)}
    check(warm_project, net.model(x), feeds, targets=["host"])
    assert weights_per_tap(warm_project, 64, 64) == 36


def test_new_weights_compile_nothing(project):
    def model(seed):
        net = Net(seed)
        return net.model(net.norm(net.conv(net.input(1, 64, 28, 28), 64, 64, (3, 3), pads=[1] * 4), 64))

    project.add(model(0))
    project.build()
    project.add(model(1))
    assert set(project.build().ran) == {"import", "pack", "bundle"}
    feeds = {"x": np.ones((1, 64, 28, 28), np.float32)}
    assert_close(load("//:net").run(feeds), onnxruntime_outputs(model(1), feeds))
