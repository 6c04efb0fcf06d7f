"""Convolution and pooling, for any size, stride, padding and channel count."""

import numpy as np
import pytest
from support.layers import random_convolution, random_pooling
from support.nets import Net
from support.reference import check, onnxruntime_outputs, seeds


@pytest.mark.parametrize("seed", seeds(30, 600))
def test_any_convolution(warm_project, seed):
    check(warm_project, random_convolution(seed))


@pytest.mark.parametrize("seed", seeds(20, 400))
def test_any_pooling(warm_project, seed):
    check(warm_project, random_pooling(seed))


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_auto_pad(warm_project, op_type, auto_pad):
    net = Net()
    inputs = [net.input(1, 3, 8, 9), *[net.weight(7, 3, 3, 2)] * (op_type == "Conv")]
    check(
        warm_project, net.model(getattr(net, op_type)(*inputs, kernel_shape=[3, 2], strides=[2, 2], auto_pad=auto_pad))
    )


def test_same_padding_counts_the_dilated_window(warm_project):
    def model(**attributes):  # ONNX Runtime refuses the first form, so it runs the second.
        net = Net()
        return net.model(net.conv(net.input(1, 3, 22, 22), 3, 5, (3, 3), dilations=[2, 3], **attributes))

    feeds = {"x": Net().weight(1, 3, 22, 22)}
    check(warm_project, model(auto_pad="SAME_UPPER"), feeds, onnxruntime_outputs(model(pads=[2, 3, 2, 3]), feeds))


def test_a_window_that_would_start_in_the_padding_is_dropped(warm_project):
    net = Net(opset=22)
    y = net.MaxPool(net.input(1, 1, 5), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    check(warm_project, net.model(y), {"x": -np.arange(5, dtype="f").reshape(1, 1, 5)}, {y: [[[0, -1, -3]]]})


def test_the_average_counts_padding_but_not_what_ceil_mode_adds(warm_project):
    net = Net()
    y = net.AveragePool(
        net.input(1, 1, 4), kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1
    )
    check(warm_project, net.model(y), {"x": np.float32([[[3, 6, 9, 12]]])}, {y: [[[3, 9, 6]]]})


@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "side"), [(320, 200, 1, 7), (96, 70, 3, 14), (8, 600, 1, 33)]
)
def test_layers_too_large_for_the_first_cache(warm_project, channels, filters, kernel, side):
    net = Net()
    x = net.Relu(net.conv(net.input(2, 4, side, side), 4, channels))
    y = net.conv(x, channels, filters, (kernel, kernel), pads=[kernel // 2] * 4)
    check(warm_project, net.model(y), targets=["host", "avx2", "sse"])


def test_an_infinity_stays_in_its_own_group(warm_project):
    net = Net()
    model = net.model(net.conv(net.input(1, 16, 3, 3), 16, 16, group=4))
    x = net.weight(1, 16, 3, 3)
    x[0, 5, 1, 1] = np.inf
    check(warm_project, model, {"x": x})
