"""Builds PTX variants of ONNX files into a folder, with all else that `python -m bench.gpu.check` needs."""

import argparse
import pickle
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import subject as subjects
from bench.__main__ import dimension
from bench.gpu import reference
from bench.gpu.folder import DEFAULT_LOADS, LOADS, SUFFIX, Node, Prepared
from bench.gpu.workspace import Attributes, workspace_for
from bench.processes import Failure
from buildtc.artifacts.blobs import blob_path, sha256

_EACH_MMA = (("sm_75", "float16"), ("sm_80", "float16"), ("sm_80", "bfloat16"))

# Of variants for one sm, the loader takes the first in float32.
VARIANTS: dict[str, Attributes] = {
    **{f"{sm}_cubin": {"sm": sm, "cubin": True} for sm in ("sm_86", "sm_90a")},
    **{sm: {"sm": sm} for sm in ("sm_50", "sm_75", DEFAULT_LOADS, "sm_90", "sm_100f", "sm_120")},
    **{name: {"sm": DEFAULT_LOADS, "loads": loads} for name, loads in LOADS.items()},
    **{f"{sm}_{precision}": {"sm": sm, "precision": precision} for sm, precision in _EACH_MMA},
}


def write(subject: subjects.Subject, artifact: Path, destination: Path) -> None:
    """`destination` is the model's pickle."""
    for file in filter(Path.is_file, artifact.resolve().rglob("*")):
        blob = Path(blob_path(str(destination.parent), sha256(file.read_bytes())))
        blob.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, blob)
    feeds = pickle.loads(subject.feeds.read_bytes())
    shuffled = {name: np.random.default_rng(1).permuted(array) for name, array in feeds.items()}
    cases = [(inputs, reference.outputs(subject.model, inputs)) for inputs in (feeds, shuffled)]
    simplified = subject.scratch / "simplified.onnx"
    reference.simplify(subject.model, simplified)
    graph = onnx.load(simplified).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    digest = sha256((artifact / "manifest.msgpack").read_bytes())
    destination.write_bytes(pickle.dumps(Prepared(digest, cases, list(map(_node, graph.node)), constants)))


def _node(node: onnx.NodeProto) -> Node:
    """Only plain values, so that reading it back needs no onnx."""
    values = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | bytes | list)}
    return Node(node.op_type, list(node.input), node.output[0], plain)


def prepare(path: Path, dims: Mapping[str, int], folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="buildtc-bench-") as scratch:
        subject = subjects.prepare(path, dims, None, Path(scratch))
        artifact = workspace_for(subject, "ptx_target", VARIANTS).first_build.artifact
        write(subject, artifact, folder / (path.stem + SUFFIX))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.prepare", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--dim", type=dimension, action="append", default=[], metavar="NAME=SIZE")
    args = parser.parse_args()
    for path in args.models:
        try:
            prepare(path, dict(args.dim), args.folder)
        except Failure as failure:
            print(f"{path}: {failure}", file=sys.stderr)
            return 1
    size = sum(file.stat().st_size for file in args.folder.rglob("*") if file.is_file())
    print(f"{args.folder} holds {size / 1e6:.1f} MB. On the GPU's machine: python -m bench.gpu.check {args.folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
