"""The rows for what stands around a model: one call from Python, the start of a C program, and the workspace."""

import json
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

import onnx
from onnx import helper

from bench import runs
from bench.processes import PYTHON, run
from bench.report import Row, Target
from bench.rounds import OURS, Results, interleave
from bench.subject import Subject, prepare
from bench.workspace import Workspace

_ALLOWED = "3 runs + 5 ms"
_WORKSPACE_BYTES = 3e6


def one_call(subject: Subject, rounds: int) -> Iterator[Row]:
    """On a model of its own: one Relu of four numbers."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    folder = subject.new_folder()
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)]), folder / "relu.onnx"
    )
    relu = prepare(folder / "relu.onnx", {}, subject.cpu, folder)
    results, _ = runs.serve(relu, Workspace(relu), (OURS, runs.REFERENCE), 1, rounds)
    yield Row("A thousand calls of a one-node model", results.map(lambda seconds: 1000 * seconds), Target(0.5, True))


def first_result_in_c(subject: Subject, rounds: int) -> Iterator[Row]:
    """From before the process is started, so with the dynamic linker, the threads and every page fault."""
    workspace, program = Workspace(subject), subject.new_folder() / "first_result"

    @cache
    def weights() -> Path:
        folder, source = workspace.first_build.artifact / "cpu", Path(__file__).with_name("first_result.c")
        flags = ["-O2", f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}"]
        run([*PYTHON, "-m", "ziglang", "cc", source, *flags, "-o", program])
        return folder / "weights.bin"

    def turn(threads: int) -> tuple[float, float]:
        command, start = [program, weights(), str(threads)], time.monotonic()
        first, *later = map(float, run(list(map(str, command))).stdout.split())
        return first - start, 3 * median(later) + 0.005

    for threads, label in runs.THREADS:
        timed = interleave({OURS: partial(turn, threads)}, rounds, warm_up=1)
        pairs = timed.samples.get(OURS, [])
        samples = {name: [pair[n] for pair in pairs] for n, name in enumerate((OURS, _ALLOWED)) if pairs}
        yield Row(
            f"Start of a C program to its first result, {label}", Results(samples, timed.failures), Target(1, True)
        )


def workspace_size(subject: Subject, rounds: int) -> Iterator[Row]:
    """As metadata.json gives it."""
    workspace = Workspace(subject)

    def ours() -> float:
        metadata = json.loads((workspace.first_build.artifact / "cpu/metadata.json").read_bytes())
        return float(sum(pool["shape"][0] for pool in metadata["workspace_pools"]))

    results = interleave({OURS: ours, "limit": lambda: _WORKSPACE_BYTES}, rounds)
    yield Row("Size of the workspace", results, Target(1, allowance=True), unit="bytes")
