"""metadata.json as values: what a model takes, gives and needs."""

from __future__ import annotations

import json
from typing import NamedTuple


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class ConstantInfo(NamedTuple):
    name_hint: str
    byte_offset: int
    data_len: int


class Metadata(NamedTuple):
    version: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    workspace_pools: tuple[TensorInfo, ...]
    constant_pools: tuple[ConstantInfo, ...]
    mod_name: str


def parse_metadata(content: memoryview) -> Metadata:
    record = json.loads(bytes(content))
    for field in ("inputs", "outputs", "workspace_pools"):
        record[field] = tuple(TensorInfo(t["name"], tuple(t["shape"]), t["dtype"]) for t in record[field])
    record["constant_pools"] = tuple(ConstantInfo(**constant) for constant in record["constant_pools"])
    return Metadata(**record)
