"""Builds ONNX models with seeded weights."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Net:
    """`net.Conv(x, w, strides=[2, 2])` adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, seed=0, opset=19):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, *shape, name=None, dtype=TensorProto.FLOAT):
        name = name or ("x" if not self.inputs else f"x{len(self.inputs)}")
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def weight(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, output=None, **attributes):
            name = f"{op_type}{len(self.nodes)}"
            results = [output] if output else [f"{name}_{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(op_type, list(map(self._name, inputs)), results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32) if isinstance(value, float) else np.asarray(value)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def conv(self, x, channels, filters, kernel=(1, 1), group=1, **attributes):
        return self.Conv(
            x, self.weight(filters, channels // group, *kernel), self.weight(filters), group=group, **attributes
        )

    def norm(self, x, channels):
        gain, variance = (self.random.uniform(0.5, 2, channels).astype(np.float32) for _ in range(2))
        return self.BatchNormalization(x, gain, self.weight(channels), self.weight(channels), variance)

    def model(self, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])


def small_mobilenet(seed=0, width=24, side=20, batch=1):
    """A stem, two inverted residuals and a classifier. `width` is that of the first block's wide layers."""
    net = Net(seed)
    x = net.Relu(net.norm(net.conv(net.input(batch, 3, side, side), 3, 8, (3, 3), strides=[2, 2], pads=[1] * 4), 8))
    for wide in (width, 40):
        y = net.Clip(net.norm(net.conv(x, 8, wide), wide), 0.0, 6.0)
        y = net.Clip(net.norm(net.conv(y, wide, wide, (3, 3), group=wide, pads=[1] * 4), wide), 0.0, 6.0)
        x = net.Add(x, net.norm(net.conv(y, wide, 8), 8))
    features = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(features, net.weight(10, 8), net.weight(10), transB=1, output="y"))


def tiny(seed=0, shape=(2, 5)):
    net = Net(seed)
    return net.model(net.Relu(net.MatMul(net.input(*shape), net.weight(5, 3)), output="y"))


def small_encoder(vocabulary=50, width=24, heads=2, longest=40):
    """One transformer layer over "ids" and "mask", with its shapes and norms written out as old exporters do."""
    net = Net(opset=13)
    ids, mask = (net.input("batch", "length", name=name, dtype=TensorProto.INT64) for name in ("ids", "mask"))
    batch, length = (net.Gather(net.Shape(ids), [dim]) for dim in (0, 1))

    def linear(x, before, after):
        return net.Add(net.MatMul(x, net.weight(before, after)), net.weight(after))

    def norm(x):
        centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        spread = net.Sqrt(net.Add(net.ReduceMean(net.Mul(centred, centred), axes=[-1]), 1e-5))
        return net.Mul(net.Div(centred, spread), net.weight(width))

    def split(x, order):
        return net.Transpose(
            net.Reshape(linear(x, width, width), net.Concat(batch, length, [heads, -1], axis=0)), perm=order
        )

    x = norm(
        net.Add(net.Gather(net.weight(vocabulary, width), ids), net.Slice(net.weight(longest, width), [0], length))
    )
    hidden = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT)), -1e4)
    scores = net.Add(net.Div(net.MatMul(split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1])), 4.0), hidden)
    mixed = net.Transpose(net.MatMul(net.Softmax(scores), split(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = norm(net.Add(x, linear(net.Reshape(mixed, net.Concat(batch, length, [width], axis=0)), width, width)))
    flat = net.Tanh(linear(net.Reshape(x, [-1, width]), width, 10))
    return net.model(net.Reshape(flat, net.Concat(batch, [-1, 10], axis=0), output="y"))
