"""The bodies of the operators that ONNX defines as functions of others.

Only a model that has such an operator pays for importing the onnx package.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from buildtc.errors import BuildtcError
from buildtc.graph.structure import DTYPES, Function, Operation
from buildtc.graph.views import View

_NUMBERS = {dtype: number for number, (dtype, _, _) in DTYPES.items()}


def _schema(op_type: str, opset: int) -> Any:
    import onnx

    return onnx.defs.get_schema(op_type, opset) if op_type.isalnum() and onnx.defs.has(op_type, opset) else None


def has_body(op_type: str, opset: int) -> bool:
    schema = _schema(op_type, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def is_unchanged(op_type: str, old: int, new: int) -> bool:
    """Whether two opsets have one definition of the operator."""
    schema = _schema(op_type, old)
    return bool(schema and schema.since_version == _schema(op_type, new).since_version)


def body(operation: Operation, opset: int, inputs: Sequence[View | None]) -> Function:
    """ONNX checks the node first, since it builds some bodies for the node's attributes and types."""
    import onnx

    from buildtc.graph.onnx_import import Decoder

    schema = _schema(operation.op_type, opset)
    names = [f"input{number}" if view else "" for number, view in enumerate(inputs)]
    types = [_type(view) if view else onnx.TypeProto() for view in inputs]
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    invalid = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, TypeError, ValueError
    try:
        node = onnx.helper.make_node(operation.op_type, names, operation.outputs)
        for name, value in operation.attributes.items():
            kind = int(schema.attributes[name].type) if value == () and name in schema.attributes else None
            node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
        onnx.shape_inference.infer_node_outputs(schema, node, dict(zip(names, types, strict=True)))
        if schema.has_context_dependent_function:
            context = node.SerializeToString(), [each.SerializeToString() for each in types]
            content = schema.get_context_dependent_function_with_opset_version(version, *context)
        else:
            content = schema.get_function_with_opset_version(version)
    except invalid as error:
        raise BuildtcError(f"ONNX finds it invalid: {str(error).strip().splitlines()[0]}") from None
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise BuildtcError("ONNX does not define it for these attributes and types. Export the model again.")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    return Decoder().function(function, version)


def _type(view: View) -> Any:
    import onnx

    shape = [extent if isinstance(extent, int) else repr(extent) for extent in view.shape]
    return onnx.helper.make_tensor_type_proto(_NUMBERS[view.dtype], shape)
