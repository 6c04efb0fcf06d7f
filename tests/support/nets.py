"""Builds ONNX models with seeded weights."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Net:
    """`net.Conv(x, w, strides=[2, 2])` adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, seed=0, opset=19):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, *shape, name=None):
        name = name or ("x" if not self.inputs else f"x{len(self.inputs)}")
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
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
