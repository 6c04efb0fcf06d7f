"""What `prepare` writes and `check` reads: one pickle for each model, and its artifact laid out as in the cache.

Variants share their weights there, with no links, so any way of copying the folder keeps it small.
"""

from itertools import product
from typing import Any, NamedTuple

from bench.engine import Arrays

SUFFIX = ".pickle"
LOADS = {
    f"lhs_{lhs}_rhs_{rhs}": {"lhs": f"{lhs}_flow_only", "rhs": f"{rhs}_flow_only"}
    for lhs, rhs in product(("main", "load"), repeat=2)
}
DEFAULT_LOADS = "sm_80"  # The variant that differs from those in LOADS by that attribute alone.


class Node(NamedTuple):
    op_type: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Prepared(NamedTuple):
    digest: str
    cases: list[tuple[Arrays, Arrays]]  # Inputs, and ONNX Runtime's outputs.
    nodes: list[Node]  # The simplified graph, for PyTorch.
    constants: Arrays
