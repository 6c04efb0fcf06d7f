"""Turns an ONNX file into what every contestant is given: one file of fixed shapes, and inputs for it."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from bench.processes import Failure

FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
# A float tensor this small may describe a shape, as Resize's scales and region do.
LARGEST_NON_WEIGHT = 8


@dataclass(frozen=True)
class Subject:
    model: Path
    feeds: Path  # a pickled dict of arrays
    cpu: str | None  # None for the host
    scratch: Path
    original: Path  # as it was given, with its dimensions open
    dims: Mapping[str, int]
    bounds: Mapping[str, int]
    batch: int  # the size that `dims` gives to the first dimension of the first input, or else 1

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))


def prepare(
    path: Path, dims: Mapping[str, int], cpu: str | None, scratch: Path, bounds: Mapping[str, int] | None = None
) -> Subject:
    try:
        model = onnx.load(path)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise Failure(f"cannot be read as ONNX: {error}") from error
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    leading = (dim.dim_param for value in inputs[:1] for dim in value.type.tensor_type.shape.dim)
    batch = dims.get(next(leading, ""), 1)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in dims:
                dim.dim_value = dims[dim.dim_param]

    random = np.random.default_rng(0)
    feeds = {value.name: _feed(value, random) for value in inputs}
    subject = Subject(scratch / "model.onnx", scratch / "feeds.pickle", cpu, scratch, path, dims, bounds or {}, batch)
    onnx.save(model, subject.model)
    subject.feeds.write_bytes(pickle.dumps(feeds))
    return subject


def _feed(value: onnx.ValueInfoProto, random: np.random.Generator) -> NDArray[Any]:
    """Noise for a float input. Any other gets ones, which are valid as indices and as masks."""
    tensor = value.type.tensor_type
    for dim in tensor.shape.dim:
        if dim.dim_value < 1:
            fix = f"add --dim {dim.dim_param}=1" if dim.dim_param else "give it a name or a size in the file"
            raise Failure(f"input {value.name} has an unbound dimension: {fix}")
    shape = [dim.dim_value for dim in tensor.shape.dim]
    values = random.standard_normal(shape) if tensor.elem_type in FLOAT_TYPES else np.ones(shape)
    return values.astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def write_retrained(source: Path, destination: Path, random: np.random.Generator) -> None:
    """Writes the same graph with each weight scaled by its own random factor near 1."""
    model = onnx.load(source)
    constants = [field.t for node in model.graph.node if node.op_type == "Constant" for field in node.attribute]
    weights = [
        tensor
        for tensor in (*model.graph.initializer, *constants)
        if tensor.data_type in FLOAT_TYPES and np.prod(tensor.dims) > LARGEST_NON_WEIGHT
    ]
    if not weights:
        raise Failure("the model has no weights to change")
    for tensor in weights:
        old = numpy_helper.to_array(tensor)
        new = (old * random.uniform(0.95, 1, old.shape)).astype(old.dtype)
        tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
    onnx.save(model, destination)
