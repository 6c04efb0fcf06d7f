"""A model without the values of its weights: all that planning is allowed to see."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

MAX_NODES = 100_000  # Also once functions and loops are expanded.
MAX_NESTING = 32  # Of functions and subgraphs.
MAX_ELEMENTS = 2**31  # In one tensor.
MAX_RANK = 16
MAX_KNOWN_ELEMENTS = 2**16  # In one tensor that shapes are computed from.
MAX_INPUTS_AND_OUTPUTS = 1000


@dataclass(frozen=True)
class Stored:
    """A tensor that the file holds: its bytes if shapes may depend on them, or else the number of a weight."""

    dtype: str
    shape: tuple[int, ...]
    content: bytes | int


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, a name, or "" for neither. An unknown rank is None."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Operation:
    """An ONNX node. An attribute of a kind that no supported operator takes is None."""

    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def subgraphs(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(name for body in self.subgraphs for name in body.captured)]


@dataclass(frozen=True)
class Reference:
    """As an attribute: whatever the enclosing function was given under this name."""

    name: str


@dataclass(frozen=True)
class Body:
    """The nodes of a graph or a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: dict[str, Stored]
    operations: tuple[Operation, ...]

    @cached_property
    def captured(self) -> set[str]:
        """What it reads from the graphs around it."""
        own = {*self.inputs, *self.initializers, *(name for node in self.operations for name in node.outputs)}
        return {*self.outputs, *(name for node in self.operations for name in node.reads)} - own


@dataclass(frozen=True)
class Function:
    opset: int
    body: Body
    defaults: dict[str, Any]


@dataclass(frozen=True)
class Structure:
    opset: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: dict[str, Stored]
    operations: tuple[Operation, ...]
    functions: dict[str, Function]  # By `op_type`.

    @property
    def body(self) -> Body:
        inputs, outputs = (tuple(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return Body(inputs, outputs, self.initializers, self.operations)


CLASSES = (Stored, Port, Operation, Reference, Body, Function, Structure)

# ONNX's element types by number: the numpy name, the `array` code, and the field for values that are not raw.
DTYPES = {
    1: ("float32", "f", "float_data"),
    2: ("uint8", "B", "int32_data"),
    3: ("int8", "b", "int32_data"),
    4: ("uint16", "H", "int32_data"),
    5: ("int16", "h", "int32_data"),
    6: ("int32", "i", "int32_data"),
    7: ("int64", "q", "int64_data"),
    9: ("bool", "B", "int32_data"),
    10: ("float16", "H", "int32_data"),
    11: ("float64", "d", "double_data"),
    12: ("uint32", "I", "uint64_data"),
    13: ("uint64", "Q", "uint64_data"),
}
