"""The rows that time builds, as whole processes. A build that did the wrong work fails, and has no time."""

import sys
import time
from collections.abc import Iterator

import numpy as np

from bench import compilers
from bench.processes import Failure, run
from bench.report import Row, Target
from bench.rounds import OURS, interleave
from bench.subject import Subject, write_retrained
from bench.workspace import Workspace

# buildtc hashes a file again while it is too new for its timestamps to be trusted.
SETTLING_SECONDS = 3


def cold(subject: Subject, rounds: int) -> Iterator[Row]:
    turns = {
        OURS: lambda: Workspace(subject).first_build.seconds,
        "IREE": lambda: compilers.iree(subject.model, subject.cpu),
        "TVM": lambda: compilers.tvm(subject.model, subject.cpu),
    }
    yield Row("Cold build", interleave(turns, rounds), Target(8, mean=6, against="IREE"))


def nothing_changed(subject: Subject, rounds: int) -> Iterator[Row]:
    workspace = Workspace(subject)
    built = False

    def ours() -> float:
        nonlocal built
        if not built:
            workspace.build()
            time.sleep(SETTLING_SECONDS)
            built = True
        build = workspace.build()
        if build.ran:
            raise Failure(f"nothing changed, yet actions ran: {build.ran}")
        return build.seconds

    turns = {OURS: ours, "python -c pass": lambda: run([sys.executable, "-c", "pass"]).seconds}
    yield Row("Nothing changed", interleave(turns, rounds, warm_up=1), Target(5, allowance=True))


def weights_changed(subject: Subject, rounds: int) -> Iterator[Row]:
    workspace = Workspace(subject)
    random = np.random.default_rng(0)  # one stream for all turns, so no weights come twice

    def ours() -> float:
        original = workspace.first_build
        write_retrained(subject.model, workspace.model, random)
        build = workspace.build()
        if "kernel" in build.ran:
            raise Failure(f"only the weights changed, yet {build.ran['kernel']} kernels were compiled")
        if build.digest == original.digest:
            raise Failure("the weights changed, yet the artifact did not")
        return build.seconds

    def iree() -> float:
        retrained = subject.scratch / "retrained.onnx"
        write_retrained(subject.model, retrained, random)
        return compilers.iree(retrained, subject.cpu)

    yield Row("Weights changed", interleave({OURS: ours, "IREE": iree}, rounds), Target(15))
