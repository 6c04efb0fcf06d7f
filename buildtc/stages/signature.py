"""The types of a stage's `run` function."""

from collections.abc import Mapping
from typing import Any

Params = Mapping[str, Any]
Inputs = Mapping[str, memoryview]
Outcome = tuple[object, Mapping[str, bytes | memoryview]]  # A small value, and blobs by name.
