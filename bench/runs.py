"""The rows that time a built model. Each engine has its own process, and only one of them runs at a time."""

import pickle
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.engine import Arrays
from bench.gpu.measures import relative_error
from bench.processes import ENVIRONMENT, PYTHON, Command, every_core_busy, exited, run
from bench.report import Row, Target
from bench.rounds import OURS, Results, interleave
from bench.subject import Subject
from bench.workspace import Workspace

REFERENCE = "ONNX Runtime"
FLOAT32 = (OURS, REFERENCE, "OpenVINO")
THREADS = ((1, "1 thread"), (2, "2 threads"))


def engine_command(mode: str, subject: Subject, workspace: Workspace, engine: str) -> Command:
    model = workspace.first_build.artifact if engine == OURS else subject.model
    return [*PYTHON, Path(__file__).with_name("engine.py"), mode, engine, model, subject.feeds]


class Server:
    """A loaded engine. It is stopped between its turns, so its spinning threads never slow a rival."""

    def __init__(self, command: Callable[[], Command], threads: int, folder: Path) -> None:
        self._outputs, self._log = folder / "outputs.pickle", folder / "log"
        self._command, self._threads = command, threads
        self._process: subprocess.Popen[bytes] | None = None

    def burst(self, sustained: bool = False) -> float:
        """The median seconds of one call, or if `sustained` the mean of many. The first burst starts the process."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # the empty reply reports it
            process.stdin.write(b"sustained\n" if sustained else b"\n")
        reply = process.stdout.readline()
        if not reply:
            raise exited(process.wait(), self._log.read_bytes())
        process.send_signal(signal.SIGSTOP)
        return float(reply)

    def outputs(self) -> Arrays:
        return dict(pickle.loads(self._outputs.read_bytes()))

    def close(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        command: Command = [*self._command(), str(self._threads), self._outputs]
        pipe = subprocess.PIPE
        with self._log.open("wb") as log:
            return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=log, env=ENVIRONMENT)


def serve(
    subject: Subject, workspace: Workspace, engines: Sequence[str], threads: int, rounds: int, sustained: bool = False
) -> tuple[Results[float], dict[str, Arrays]]:
    """The seconds of one call, and the outputs of each engine that was measured."""
    command = partial(engine_command, "serve", subject, workspace)
    servers = {name: Server(partial(command, name), threads, subject.new_folder()) for name in engines}
    with ExitStack() as stack:
        turns = {name: partial(stack.enter_context(closing(each)).burst, sustained) for name, each in servers.items()}
        results = interleave(turns, rounds, warm_up=1)
    return results, {name: servers[name].outputs() for name in results.samples}


def _errors(outputs: dict[str, Arrays]) -> dict[str, float]:
    names = (name for name in outputs if name != REFERENCE and REFERENCE in outputs)
    return {name: relative_error(outputs[name], outputs[REFERENCE]) for name in names}


def _title(what: str, subject: Subject, threads: str) -> str:
    return f"{what}, batch {subject.batch}, {threads}" if subject.batch > 1 else f"{what}, {threads}"


def inference(subject: Subject, rounds: int) -> Iterator[Row]:
    workspace = Workspace(subject)
    target = Target(1.2, mean=1.2) if subject.batch > 1 else Target(1.15, mean=1.35, floor=1)
    for threads, label in THREADS:
        results, outputs = serve(subject, workspace, FLOAT32, threads, rounds)
        yield Row(_title("One inference", subject, label), results, target, errors=_errors(outputs))


def bfloat16(subject: Subject, rounds: int) -> Iterator[Row]:
    """One race gives both rows. ONNX Runtime has no bfloat16 on x86."""
    workspace, peer = Workspace(subject, precision="bfloat16"), "OpenVINO bf16"
    for threads, label in THREADS:
        results, outputs = serve(subject, workspace, (*FLOAT32, peer), threads, rounds)
        for what, names, factor in (("In bfloat16", (OURS, peer), 1.4), ("In bfloat16 against float32", FLOAT32, 2)):
            errors = {name: error for name, error in _errors(outputs).items() if name in names}
            yield Row(_title(what, subject, label), results.of(*names), Target(factor, mean=factor), errors=errors)


def avx2(subject: Subject, rounds: int) -> Iterator[Row]:
    """ONNX Runtime cannot be held to AVX2, so it only says what the outputs should be."""
    workspace = Workspace(replace(subject, cpu="x86-64-v3"))
    _, expected = serve(subject, workspace, [REFERENCE], threads=1, rounds=0)
    for threads, label in THREADS:
        results, outputs = serve(subject, workspace, (OURS, "OpenVINO AVX2"), threads, rounds)
        errors = _errors(outputs | expected)
        yield Row(_title("With AVX2 only", subject, label), results, Target(1.2, mean=1.2), errors=errors)


def busy(subject: Subject, rounds: int) -> Iterator[Row]:
    """A sample is a mean, since the median call of a quick model fits between two interruptions."""
    threads, label = THREADS[-1]
    with every_core_busy():
        results, outputs = serve(subject, Workspace(subject), FLOAT32, threads, rounds, sustained=True)
    yield Row(_title("With every core busy", subject, label), results, Target(1), errors=_errors(outputs))


def first_result(subject: Subject, rounds: int) -> Iterator[Row]:
    workspace = Workspace(subject)

    def turn(engine: str) -> tuple[float, float]:
        *_, seconds, added_bytes = run(engine_command("first", subject, workspace, engine)).stdout.split()
        return float(seconds), float(added_bytes)

    results = interleave({name: partial(turn, name) for name in (OURS, REFERENCE)}, rounds, warm_up=1)
    yield Row("Import, load and first result", results.map(lambda sample: sample[0]), Target(3))
    yield Row("Peak memory added by those", results.map(lambda sample: sample[1]), Target(2), unit="bytes")
