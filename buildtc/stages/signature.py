"""The types of a stage's `run` function."""

from collections.abc import Mapping
from typing import Any

from buildtc.artifacts.blobs import Content

Params = Mapping[str, Any]
Inputs = Mapping[str, memoryview]
Outcome = tuple[object, Mapping[str, Content]]  # A small value, and blobs by name.
