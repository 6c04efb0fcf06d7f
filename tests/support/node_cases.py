"""The onnx package's node tests that have plain tensors in the default domain, as models with data to run on."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from buildtc.graph.deciding import deciding
from buildtc.graph.structure import DTYPES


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
    for name in sorted({name for _, name in deciding(model)} & set(feeds)):
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    for port in model.graph.input:
        if port.name in feeds:
            port.type.CopyFrom(helper.make_tensor_type_proto(port.type.tensor_type.elem_type, feeds[port.name].shape))
    return Case(test.name, operator, model, feeds, expected, test.rtol, test.atol)
