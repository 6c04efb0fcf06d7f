"""A small model for each operator with no window. Every back end is tested on all of them."""

import numpy as np
from onnx import TensorProto, numpy_helper

from support.nets import Net

_UNARY = ["Relu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Exp", "Abs", "Neg", "LeakyRelu", "Reciprocal", "Sqrt"]

# Each takes the net and an input of shape [2, 3, 4, 5], and has the opsets to try.
_CASES = {
    "unary": (lambda n, x: [getattr(n, op_type)(x) for op_type in _UNARY], 19),
    "wide_concat": (lambda n, x: n.Concat(*n.Split(n.Reshape(x, [120]), outputs=120)[::-1], n.weight(9), axis=0), 13),
    "arithmetic": (lambda n, x: n.Div(n.Sub(n.Mul(x, n.input(3, 1, 5)), n.weight(4, 1)), n.Add(n.Abs(x), 1.0)), 7, 19),
    "variadic": (lambda n, x: n.Sum(n.Max(x, n.input(5), 0.5), n.Min(x, n.weight(4, 5)), n.Sum(x)), 13),
    "prelu": (lambda n, x: n.PRelu(x, n.weight(3, 1, 1)), 9),
    "clip_attributes": (lambda n, x: n.Clip(x, min=-1.0), 10),
    "clip_inputs": (lambda n, x: n.Clip(n.Clip(x, "", 0.5), n.input()), 13),
    "clip_crossed": (lambda n, x: n.Clip(x, 1.0, -1.0), 13),
    "norm_alone": (lambda n, x: n.norm(x, 3), 9, 15),
    "softmax": (lambda n, x: [n.Softmax(x), n.Softmax(x, axis=2), n.Softmax(x, axis=0)], 11, 13),
    "reduce_attributes": (
        lambda n, x: [n.ReduceMean(x, axes=[0, -1]), n.ReduceMax(x), n.ReduceSum(x, axes=[1], keepdims=0)],
        11,
    ),
    "reduce_inputs": (lambda n, x: [n.ReduceMin(x, [2, 3], keepdims=0), n.ReduceSum(x, noop_with_empty_axes=1)], 18),
    "global_pools": (lambda n, x: [n.GlobalAveragePool(x), n.GlobalMaxPool(x)], 19),
    "reshape": (lambda n, x: [n.Reshape(x, [0, -1, 6]), n.Flatten(x, axis=-1), n.Flatten(x, axis=0)], 13),
    "reshape_transposed": (lambda n, x: n.Reshape(n.Transpose(n.Reshape(n.Transpose(x), [8, 15])), [10, 12]), 13),
    "squeeze_attributes": (lambda n, x: n.Squeeze(n.Unsqueeze(x, axes=[0, 3]), axes=[3]), 10),
    "squeeze_inputs": (lambda n, x: n.Squeeze(n.Unsqueeze(x, [-1, 1])), 13),
    "slice_attributes": (lambda n, x: n.Slice(x, starts=[1, -2], ends=[2, 1000]), 9),
    "slice_backwards": (lambda n, x: n.Slice(x, [-1, -100, 0], [-100, -100, 9], [3, 1, 2], [-2, -1, 3]), 13),
    "split_attributes": (lambda n, x: n.Split(x, axis=-1, split=[2, 3], outputs=2), 11),
    "split_uneven": (lambda n, x: n.Split(x, axis=3, num_outputs=3, outputs=3), 18),
    "concat": (lambda n, x: n.Concat(x, n.weight(2, 1, 4, 5), n.Slice(x, [0], [0], [1]), n.Relu(x), axis=1), 13),
    "gather": (lambda n, x: [n.Gather(x, np.int64(-1), axis=1), n.Gather(x, [[3, 2], [1, 0]], axis=2)], 13),
    "expand": (lambda n, x: n.Expand(n.Unsqueeze(x, [2]), [2, 1, 1, 3, 1, 1]), 13),
    "pad_attributes": (lambda n, x: n.Pad(x, pads=[0, 1, 2, 0, 1, 0, 0, 3], value=1.5), 10),
    "pad_crops": (lambda n, x: n.Pad(x, [-1, 2, 2, -2], 0.5, [2, 3]), 18),
    "pad_modes": (lambda n, x: [n.Pad(x, [0, 1, 3, 2, 1, 0, 1, 4], mode=m) for m in ("edge", "reflect", "wrap")], 19),
    "pass_through": (lambda n, x: [n.Dropout(n.Identity(x)), n.Cast(x, to=TensorProto.FLOAT), x], 7, 13),
    "constant_output": (
        lambda n, x: [n.Add(n.weight(3, 2), n.Constant(value_floats=[1.0, 2.0])), n.Exp(n.weight(4))],
        13,
    ),
    "filled": (
        lambda n, x: n.Add(x, n.ConstantOfShape(n.Shape(x, start=1), value=numpy_helper.from_array(np.float32([2])))),
        15,
    ),
    "shape_arithmetic": (lambda n, x: n.Reshape(x, n.Concat(_halved(n, n.Gather(n.Shape(x), [1])), [-1], axis=0)), 13),
    "integer_division": (lambda n, x: n.Slice(x, n.Div([-7], [2]), [99], [3]), 13),
}


def _halved(net, size):
    return net.Cast(net.Floor(net.Ceil(net.Div(net.Cast(size, to=TensorProto.FLOAT), 2.0))), to=TensorProto.INT64)


CASES = [(name, opset) for name, (_, *opsets) in _CASES.items() for opset in opsets]


def operator_case(name, opset):
    net = Net(opset=opset)
    outputs = _CASES[name][0](net, net.input(2, 3, 4, 5))
    return net.model(*([outputs] if isinstance(outputs, str) else outputs))
