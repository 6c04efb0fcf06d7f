"""The onnx package's node tests that have plain tensors in the default domain, as models with data to run on."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from buildtc.graph.structure import DTYPES

# The inputs that decide a shape, an axis or a mode, by position. Only what these depend on becomes a constant.
_DECIDING = {
    **dict.fromkeys(["ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow", "If"], (0,)),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "LogCumSumExp", "OneHot"], (1,)),
    **dict.fromkeys(["Reshape", "Split", "Squeeze", "Tile", "TopK", "Unpack", "Unsqueeze", "Upsample"], (1,)),
    **dict.fromkeys(["Col2Im", "DFT"], (1, 2)),
    **dict.fromkeys(["Pad", "STFT"], (1, 3)),
    **dict.fromkeys(["Dropout", "MaxUnpool"], (2,)),
    "MelWeightMatrix": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


class Case(NamedTuple):
    name: str
    operator: str  # The one under test, also where the model is its function's body.
    model: onnx.ModelProto
    feeds: dict
    expected: dict
    rtol: float
    atol: float


@cache
def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    operators = {test.name: test.model.graph.node[-1].op_type for test in tests}
    return [_case(test, operators[test.name.partition("_expanded")[0]]) for test in tests if _is_plain(test.model)]


def _is_plain(model):
    types = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    return types <= set(DTYPES) and all(node.domain in ("", "ai.onnx") for node in model.graph.node)


def _case(test, operator):
    ((inputs, outputs),) = test.data_sets
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    feeds, expected = (
        {port.name: numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a) for port, a in pairs}
        for pairs in (zip(model.graph.input, inputs, strict=True), zip(model.graph.output, outputs, strict=True))
    )
    for name in sorted(_deciding(model.graph) & set(feeds)):
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    for port in model.graph.input:
        if port.name in feeds:
            port.type.CopyFrom(helper.make_tensor_type_proto(port.type.tensor_type.elem_type, feeds[port.name].shape))
    return Case(test.name, operator, model, feeds, expected, test.rtol, test.atol)


def _deciding(graph):
    names = set()
    for node in reversed(graph.node):
        positions = (1,) if node.op_type.startswith("Reduce") else _DECIDING.get(node.op_type, ())
        names |= {name for position, name in enumerate(node.input) if position in positions}
        if names & set(node.output) and node.op_type not in ("Shape", "Size"):
            names |= set(node.input[:1] if node.op_type == "CastLike" else node.input) - {""}
        for attribute in node.attribute:
            names |= _deciding(attribute.g)
    return names - {""}
