"""Finds the first kernel whose result is not the reference's, by running a target one step at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.details import read_details
from buildtc.artifacts.expressions import from_plain
from buildtc.artifacts.manifest import GRAPH
from buildtc.artifacts.scopes import GLOBAL, image_size
from buildtc.runtime import Model
from buildtc.runtime.feeds import Arrays
from buildtc.runtime.launches import read_storage, scopes_of
from buildtc.runtime.signature import Signature
from buildtc.runtime.steps import stepper_of

Judge = Callable[[NDArray[Any], NDArray[Any]], str | None]  # How what was found differs from what is wanted.

_NAMES_SHOWN = 6


class Kernels:
    """Those of one loaded target."""

    def __init__(self, model: Model, kind: str, files: Mapping[str, memoryview]) -> None:
        self._model, self._kind, self._signature = model, kind, Signature(model.metadata, files[GRAPH])
        self._graph, self._steps = json.loads(bytes(files[GRAPH])), read_details(files)["steps"]
        self._first = len(self._graph["arg_nodes"])
        self.value_names = list(dict.fromkeys(step["value"]["name"] for step in self._steps if step["value"]))

    def first_difference(self, feeds: Arrays, reference: Arrays, judge: Judge) -> str | None:
        """A sentence that names the kernel, or None if all that can be compared agree."""
        unchecked: dict[int, list[int]] = {}  # For each entry that was not compared: those it stands on, and itself.
        for entry, name, found in self._results(feeds):
            sources = (source for source, *_ in self._graph["nodes"][entry]["inputs"])
            before = sorted({other for source in sources for other in unchecked.get(source, ())})
            if found is None or name not in reference:
                unchecked[entry] = [*before, entry][-_NAMES_SHOWN:]
            elif cause := judge(found, reference[name]):
                sentence = f"The first kernel whose output differs is {self._title(entry)}: value {name!r} {cause}"
                doubt = f" It reads what {_listed([self._name(n) for n in before])} wrote, which no ONNX value holds."
                return sentence + doubt * bool(before)
        return None

    def writer_of(self, output: str) -> str:
        number = [info.name for info in self._model.metadata.outputs].index(output)
        entry = self._graph["heads"][number][0]
        return self._title(entry) if entry >= self._first else "none, since it is empty"

    def _results(self, feeds: Arrays) -> Iterator[tuple[int, str, NDArray[Any] | None]]:
        dims = self._signature.sizes([feeds[info.name] for info in self._model.metadata.inputs]).dims
        stepper, storage = stepper_of(self._model, self._kind, feeds), read_storage(self._graph)
        attributes, scopes = self._graph["attrs"], scopes_of(self._graph)
        for step, record in enumerate(self._steps):
            stepper.run(step)
            entry, value = self._first + step, record["value"]
            if value is None:
                yield entry, "", None
                continue
            number = attributes["storage_id"][1][entry]
            memory = stepper.read(number, storage[number])
            if scopes[entry] != GLOBAL:  # The image may be shared with larger tensors.
                height, width = image_size(attributes["shape"][1][entry], scopes[entry])
                memory = memory[:height, : width * storage[number].pixel_bytes].flatten()
            shape = [from_plain(extent).evaluate(dims) for extent in value["shape"]]
            places = {f"i{dim}": index for dim, index in enumerate(np.indices(shape, sparse=True))}
            offsets = np.broadcast_to(from_plain(value["offset"]).evaluate(dims | places, np.minimum), shape)
            yield entry, value["name"], _elements(memory, value["dtype"], offsets)

    def _name(self, entry: int) -> str:
        return str(self._graph["nodes"][entry]["attrs"]["func_name"])

    def _title(self, entry: int) -> str:
        nodes = [repr(name) for name in self._graph["metadata"]["onnx_nodes"][entry]]
        return f"{self._name(entry)} (step {entry - self._first}, node{'s' * (len(nodes) > 1)} {_listed(nodes)})"


def _elements(memory: NDArray[np.uint8], dtype: str, offsets: NDArray[Any]) -> NDArray[Any]:
    if dtype == "bfloat16":
        return np.asarray(_elements(memory, "uint16", offsets).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(np.frombuffer(memory, dtype, memory.size // np.dtype(dtype).itemsize)[offsets])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
