"""Splits an ONNX file into its structure and the values of its weights, and checks that the two agree."""

from __future__ import annotations

import importlib.machinery
import importlib.util
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

from google.protobuf.message import DecodeError

from buildtc.errors import BuildtcError
from buildtc.graph.deciding import Name, deciding, nodes_in
from buildtc.graph.onnx_wire import lift
from buildtc.graph.structure import (
    DTYPES,
    MAX_KNOWN_ELEMENTS,
    MAX_NODES,
    Body,
    Function,
    Operation,
    Port,
    Reference,
    Stored,
    Structure,
)

MODEL, SMALL, EXTERNAL = "onnx", "small", "external/"
_ALIGNMENT = 8
_MAX_FILE_BYTES = 2**31  # Protocol buffers end here.
_DEFAULT_DOMAINS = ("", "ai.onnx")

_Place = tuple[str, int]


@cache
def messages() -> Any:
    """The onnx package's message classes alone: importing all of it takes longer than a whole rebuild."""
    package = importlib.util.find_spec("onnx")
    assert package
    spec = importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse(content: memoryview) -> tuple[Any, dict[bytes, slice]]:
    """The model, and where the large tensors that it leaves out lie in `content`."""
    if bytes(content[:40]) == b"version https://git-lfs.github.com/spec/":
        raise BuildtcError("this is a Git LFS pointer, not an ONNX model. Run `git lfs pull` to fetch the model.")
    if len(content) >= _MAX_FILE_BYTES:
        raise BuildtcError("an ONNX file must be under 2 GiB. Save the model with external data.")
    model = messages().ModelProto()
    rest, lifted = lift(content)
    try:
        model.ParseFromString(rest)
    except DecodeError:
        model.Clear()
    if not model.graph.output:
        cause = "not an ONNX model, or one that is cut short" if content else "empty, and so not an ONNX model"
        raise BuildtcError(f"the file is {cause}. Export or download the model again.")
    if len(model.graph.node) > MAX_NODES:
        raise BuildtcError(f"the model has {len(model.graph.node)} nodes, over the limit of {MAX_NODES}. Split it.")
    if model.graph.sparse_initializer:
        raise BuildtcError("sparse initializers are not supported. Export the model with dense weights.")
    return model, lifted


def external_files(model: Any) -> list[str]:
    """The locations that the model names, as it spells them."""

    def tensors() -> Iterator[Any]:
        yield from model.graph.initializer
        for holder in (model.graph, *model.functions):
            attributes = [attribute for node in nodes_in(holder.node) for attribute in node.attribute]
            for attribute in (*attributes, *getattr(holder, "attribute_proto", ())):
                yield from (attribute.t, *attribute.g.initializer)

    return sorted({_external(t).get("location", "") for t in tensors() if t.data_location == t.EXTERNAL})


def inputs(model: Any) -> tuple[Port, ...]:
    """Old exporters list the weights among the inputs. They are weights all the same."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return tuple(_port(value) for value in model.graph.input if value.name not in weights)


def _external(tensor: Any) -> dict[str, str]:
    return {_text(entry.key): _text(entry.value) for entry in tensor.external_data}


def _text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _dtype(number: int) -> str:
    names = {value: name.lower() for name, value in messages().TensorProto.DataType.items()}
    return DTYPES[number][0] if number in DTYPES else names.get(number, f"type {number}")


def _opset(imports: Any, default: int) -> int:
    return max((entry.version for entry in imports if entry.domain in _DEFAULT_DOMAINS), default=default)


def _op_type(domain: str, name: str, overload: str) -> str:
    prefix = "" if domain in _DEFAULT_DOMAINS else f"{_text(domain)}."
    return prefix + _text(name) + (f":{_text(overload)}" if overload else "")


class Decoder:
    """Turns nodes into operations. Every tensor's values stay in the structure."""

    def __init__(self) -> None:
        self._lifted: Mapping[bytes, slice] = {}
        self._files: Mapping[str, memoryview] = {}

    def function(self, function: Any, opset: int) -> Function:
        inputs, outputs = tuple(map(_text, function.input)), tuple(map(_text, function.output))
        body = Body(inputs, outputs, {}, tuple(self._operation(node, function.name) for node in function.node))
        defaults = self._attributes(function.attribute_proto, (function.name, ""))
        return Function(_opset(function.opset_import, opset), body, defaults)

    def _keep(self, stored: Stored, content: bytes | memoryview, place: _Place | None, name: Name) -> Stored:
        return replace(stored, content=bytes(content))

    def _graph(self, graph: Any, scope: str) -> Body:
        initializers = {_text(tensor.name): self._stored(tensor, (scope, tensor.name)) for tensor in graph.initializer}
        inputs, outputs = (tuple(_text(value.name) for value in values) for values in (graph.input, graph.output))
        return Body(inputs, outputs, initializers, tuple(self._operation(node, scope) for node in graph.node))

    def _operation(self, node: Any, scope: str) -> Operation:
        sources, outputs = tuple(map(_text, node.input)), tuple(map(_text, node.output))
        first = next(iter(outputs), "")
        op_type = _op_type(node.domain, node.op_type, node.overload)
        attributes = self._attributes(node.attribute, (scope, first))
        return Operation(op_type, _text(node.name) or first, sources, outputs, attributes)

    def _attributes(self, attributes: Any, owner: Name) -> dict[str, object]:
        return {_text(attribute.name): self._attribute(attribute, owner) for attribute in attributes}

    def _attribute(self, attribute: Any, owner: Name) -> object:
        if attribute.ref_attr_name:
            return Reference(_text(attribute.ref_attr_name))
        match attribute.type:
            case attribute.INT:
                return attribute.i
            case attribute.FLOAT:
                return attribute.f
            case attribute.STRING:
                return _text(attribute.s)
            case attribute.INTS:
                return tuple(attribute.ints)
            case attribute.FLOATS:
                return tuple(attribute.floats)
            case attribute.STRINGS:
                return tuple(map(_text, attribute.strings))
            case attribute.TENSOR:
                return self._stored(attribute.t, owner)
            case attribute.GRAPH:
                return self._graph(attribute.g, owner[0])
        return None

    def _stored(self, tensor: Any, name: Name) -> Stored:
        shape = tuple(tensor.dims)
        if tensor.data_type not in DTYPES:  # Refused by any operator that uses it.
            return Stored(_dtype(tensor.data_type), shape, -1)
        dtype, code, field = DTYPES[tensor.data_type]
        size = prod(shape) * array(code).itemsize
        place, location = None, None
        content: bytes | memoryview
        try:
            if tensor.data_location == tensor.EXTERNAL:
                entries = _external(tensor)
                location, start = entries["location"], int(entries.get("offset", 0))
                place = (EXTERNAL + location, start)
                length = int(entries.get("length", size)) if start >= 0 else 0
                content = self._files[place[0]][start : start + length]
            elif span := self._lifted.get(raw := tensor.raw_data):
                place, content = (MODEL, span.start), self._files[MODEL][span]
            else:
                content = raw or array(code, getattr(tensor, field)).tobytes()
        except (ValueError, OverflowError) as error:
            raise BuildtcError(f"tensor {tensor.name!r} is malformed: {error}. Export the model again.") from None
        if len(content) != size or any(extent < 0 for extent in shape):
            holder = f"external data file {location!r}" if location is not None else "the file"
            raise BuildtcError(
                f"tensor {tensor.name!r} is {dtype}{list(shape)}, which takes {size} bytes, but {holder} has "
                f"{len(content)} for it. Export or download the model again."
            )
        return self._keep(Stored(dtype, shape, b""), content, place, name)


class Importer(Decoder):
    """Weight `n` is at `places[n]`, a (file, offset). The file is MODEL itself, SMALL, or an external location after
    EXTERNAL. `files` has the first and the last by those names. `embedded` has the weights that are not external."""

    def __init__(self, model: Any, lifted: Mapping[bytes, slice], files: Mapping[str, memoryview]) -> None:
        self.places: list[_Place] = []
        self.small = bytearray()
        self.embedded: list[bytes | memoryview] = []
        self._lifted, self._files, self._deciding = lifted, files, deciding(model)
        opset, body = _opset(model.opset_import, 0), self._graph(model.graph, "")
        functions = {_op_type(f.domain, f.name, f.overload): self.function(f, opset) for f in model.functions}
        outputs = tuple(map(_port, model.graph.output))
        self.structure = Structure(opset, inputs(model), outputs, body.initializers, body.operations, functions)

    def _keep(self, stored: Stored, content: bytes | memoryview, place: _Place | None, name: Name) -> Stored:
        size, may_decide = len(content), name in self._deciding or not stored.dtype.startswith("float")
        if prod(stored.shape) <= (MAX_KNOWN_ELEMENTS if may_decide else 1):
            return super()._keep(stored, content, place, name)
        self.places.append(place or (SMALL, len(self.small)))
        if not place or place[0] == MODEL:
            self.embedded.append(content)
        if not place:
            self.small += content
            self.small += bytes(-size % _ALIGNMENT)
        return replace(stored, content=len(self.places) - 1)


def _port(value: Any) -> Port:
    tensor = value.type.tensor_type
    dtype = _dtype(tensor.elem_type) if value.type.HasField("tensor_type") else "undefined"
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return Port(_text(value.name), dtype, shape if tensor.HasField("shape") else None)
