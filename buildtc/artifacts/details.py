"""details.msgpack: what `inspect`, `bench --profile` and `test` know of a target's kernels. No run needs it."""

from __future__ import annotations

from collections.abc import Mapping

import msgpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DETAILS = "details.msgpack"


def read_details(files: Mapping[str, memoryview]) -> dict[str, Any]:
    """`specs` by kernel name, and a record for each of the `steps`. Both are empty if the target lacks the file."""
    return {"specs": {}, "steps": []} | (msgpack.unpackb(files[DETAILS]) if DETAILS in files else {})
