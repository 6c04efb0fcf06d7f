"""Splits an ONNX file into its structure and the values of its weights, and checks that the two agree."""

from __future__ import annotations

import importlib.machinery
import importlib.util
from array import array
from collections.abc import Iterator, Mapping
from functools import cache
from math import prod
from typing import Any

from google.protobuf.message import DecodeError

from buildtc.errors import BuildtcError
from buildtc.graph.onnx_wire import lift
from buildtc.graph.structure import DTYPES, MAX_KNOWN_ELEMENTS, MAX_NODES, Operation, Port, Stored, Structure

MODEL, SMALL, EXTERNAL = "onnx", "small", "external/"
_ALIGNMENT = 8
_MAX_FILE_BYTES = 2**31  # Protocol buffers end here.
_DEFAULT_DOMAINS = ("", "ai.onnx")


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
        yield from (attribute.t for node in model.graph.node for attribute in node.attribute)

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


class Importer:
    """Weight `n` is at `places[n]`, a (file, offset). The file is MODEL itself, SMALL, or an external location after
    EXTERNAL. `files` has the first and the last by those names. `embedded` has the weights that are not external."""

    def __init__(self, model: Any, lifted: Mapping[bytes, slice], files: Mapping[str, memoryview]) -> None:
        self.places: list[tuple[str, int]] = []
        self.small = bytearray()
        self.embedded: list[bytes | memoryview] = []
        self._lifted, self._files = lifted, files
        graph = model.graph
        initializers = {_text(tensor.name): self._stored(tensor) for tensor in graph.initializer}
        self.structure = Structure(
            opset=max((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), default=0),
            inputs=inputs(model),
            outputs=tuple(map(_port, graph.output)),
            initializers=initializers,
            operations=tuple(map(self._operation, graph.node)),
        )

    def _operation(self, node: Any) -> Operation:
        domain = "" if node.domain in _DEFAULT_DOMAINS else f"{_text(node.domain)}."
        sources, outputs = tuple(map(_text, node.input)), tuple(map(_text, node.output))
        attributes = {_text(attribute.name): self._attribute(attribute) for attribute in node.attribute}
        name = _text(node.name) or next(iter(outputs), "")
        return Operation(domain + _text(node.op_type), name, sources, outputs, attributes)

    def _attribute(self, attribute: Any) -> object:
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
            case attribute.TENSOR:
                return self._stored(attribute.t)
        return None

    def _stored(self, tensor: Any) -> Stored:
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
        if prod(shape) <= (1 if dtype.startswith("float") else MAX_KNOWN_ELEMENTS):
            return Stored(dtype, shape, bytes(content))
        self.places.append(place or (SMALL, len(self.small)))
        if location is None:
            self.embedded.append(content)
        if not place:
            self.small += content
            self.small += bytes(-size % _ALIGNMENT)
        return Stored(dtype, shape, len(self.places) - 1)


def _port(value: Any) -> Port:
    tensor = value.type.tensor_type
    dtype = _dtype(tensor.elem_type) if value.type.HasField("tensor_type") else "undefined"
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return Port(_text(value.name), dtype, shape if tensor.HasField("shape") else None)
