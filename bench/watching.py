"""The rows that time `buildtc watch`, from the end of a save until it reports the new artifact, beside IREE."""

import itertools
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

from bench import compilers
from bench.processes import Failure
from bench.report import Row, Target
from bench.rounds import OURS, Results, interleave
from bench.subject import Subject, write_retrained
from bench.workspace import LABEL, Workspace

LIMIT_SECONDS = 0.150
PAUSE_SECONDS = 1.0  # Between saves, as a person leaves.


def weights_saved(subject: Subject, rounds: int) -> Iterator[Row]:
    random = np.random.default_rng(0)
    results = _race(subject, rounds, lambda path: write_retrained(subject.model, path, random), compiles=False)
    yield Row("Weights saved, in watch mode", results, Target(50))
    if OURS in results.samples:
        limited = Results({OURS: results.samples[OURS], "the limit": [LIMIT_SECONDS]}, {})
        yield Row("The same, against a fixed limit", limited, Target(1, allowance=True))


def layer_saved(subject: Subject, rounds: int) -> Iterator[Row]:
    factors = itertools.count(2)
    results = _race(subject, rounds, lambda path: _write_dilated(subject.model, path, next(factors)), compiles=True)
    yield Row("One changed layer saved, in watch mode", results, Target(25))


def _race(subject: Subject, rounds: int, write: Callable[[Path], None], compiles: bool) -> Results[float]:
    workspace, edited = Workspace(subject), subject.scratch / "edited.onnx"
    digests: list[str] = []

    def next_build() -> int:
        report = json.loads(lines.readline() or '{"ok": false, "error": "buildtc watch ended"}')
        if not report["ok"]:
            raise Failure(report["error"])
        digests.append(report["outputs"][LABEL]["digest"])
        return int(report["actions"]["kernel"]["run"])

    def ours() -> float:
        if not digests:
            next_build()
        write(edited)
        time.sleep(PAUSE_SECONDS)
        shutil.copyfile(edited, workspace.model)
        saved = time.perf_counter()
        kernels = next_build()
        seconds = time.perf_counter() - saved
        if bool(kernels) != compiles or digests[-1] in digests[:-1]:
            raise Failure(f"the build did the wrong work: {kernels} kernels, artifact {digests[-1]}")
        return seconds

    def iree() -> float:
        write(edited)
        return compilers.iree(edited, subject.cpu)

    with ExitStack() as stack:
        try:
            lines = stack.enter_context(workspace.watching())
        except Failure as failure:
            return Results({}, {OURS: str(failure)})
        return interleave({OURS: ours, "IREE": iree}, rounds)


def _write_dilated(source: Path, destination: Path, factor: int) -> None:
    """Dilates the middle one of the padded convolutions, and its padding alike, so that every shape stays."""
    model = onnx.load(source)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    padded = [node for node in convolutions if any(a.name == "pads" and any(a.ints) for a in node.attribute)]
    if not padded:
        raise Failure("the model has no padded convolution to change")
    node = padded[len(padded) // 2]
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if "dilations" not in attributes:
        node.attribute.append(onnx.helper.make_attribute("dilations", [1] * (len(attributes["pads"].ints) // 2)))
    for attribute in node.attribute:
        if attribute.name in ("pads", "dilations"):
            attribute.ints[:] = [factor * value for value in attribute.ints]
    onnx.save(model, destination)
