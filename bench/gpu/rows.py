"""The rows that time a PTX build, and a model on PoCL."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

from bench.gpu import reference
from bench.gpu.engines import pocl_device
from bench.gpu.measures import relative_error
from bench.gpu.workspace import workspace_for
from bench.processes import Command, Failure, console_script, run
from bench.report import Row, Target
from bench.rounds import OURS, interleave
from bench.runs import Server
from bench.subject import Subject
from buildtc.runtime.backend import Unfit
from buildtc.runtime.cores import usable_cores

SM = "sm_80"


def cold_ptx(subject: Subject, rounds: int) -> Iterator[Row]:
    """Both stop at PTX, which the driver compiles."""

    def iree() -> float:
        folder = subject.new_folder()
        options = ["--iree-hal-target-device=cuda", f"--iree-cuda-target={SM}", "--iree-opt-level=O3"]
        imported = run([console_script("iree-import-onnx"), subject.model, "-o", "model.mlir"], folder)
        compiled = run([console_script("iree-compile"), "model.mlir", *options, "-o", "model.vmfb"], folder)
        return imported.seconds + compiled.seconds

    turns = {OURS: lambda: workspace_for(subject, "ptx_target", {"gpu": {"sm": SM}}).first_build.seconds, "IREE": iree}
    yield Row(f"Cold build for {SM}", interleave(turns, rounds), Target(3))


def _artifact(subject: Subject, binary: bool) -> Path:
    try:
        name = pocl_device()[1].name
    except (Unfit, StopIteration):
        raise Failure("there is no PoCL device: install pyopencl and pocl-opencl-icd") from None
    workspace = workspace_for(subject, "opencl_target", {"pocl": {"device": name} if binary else {}})
    return workspace.first_build.artifact


def _engine(subject: Subject, mode: str, engine: str, model: Path) -> Command:
    """Every cache starts empty: PoCL's, buildtc's and tinygrad's."""
    empty = subject.new_folder()
    caches = [f"{name}={empty / name}" for name in ("POCL_CACHE_DIR", "BUILDTC_CACHE", "XDG_CACHE_HOME")]
    return ["env", *caches, sys.executable, "-m", "bench.gpu.engines", mode, engine, model, subject.feeds]


def inference(subject: Subject, rounds: int) -> Iterator[Row]:
    """From numpy arrays to numpy arrays."""
    commands = {
        OURS: lambda: _engine(subject, "serve", OURS, _artifact(subject, binary=False)),
        "tinygrad": lambda: _engine(subject, "serve", "tinygrad", subject.model),
    }
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(closing(Server(command, usable_cores(), subject.new_folder())))
            for name, command in commands.items()
        }
        results = interleave({name: server.burst for name, server in servers.items()}, rounds, warm_up=1)
    expected = reference.outputs(subject.model, pickle.loads(subject.feeds.read_bytes()))
    errors = {name: relative_error(servers[name].outputs(), expected) for name in results.samples}
    yield Row("One inference on PoCL", results, Target(2), errors=errors)


def first_result(subject: Subject, rounds: int) -> Iterator[Row]:
    """It includes a run, since PoCL compiles each kernel when it is first launched."""
    artifact = cache(partial(_artifact, subject))

    def turn(binary: bool) -> float:
        *_, seconds, _ = run(_engine(subject, "first", OURS, artifact(binary))).stdout.split()
        return float(seconds)

    turns = {OURS: partial(turn, True), "from source": partial(turn, False)}
    yield Row("Load and first result on PoCL, from a binary", interleave(turns, rounds), Target(10))
