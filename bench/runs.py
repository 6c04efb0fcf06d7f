"""The rows that time a built model. Each engine has its own process, and only one of them runs at a time."""

import pickle
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from bench.engine import ENGINES, Arrays
from bench.gpu.measures import relative_error
from bench.processes import ENVIRONMENT, PYTHON, Command, exited, run
from bench.report import Row, Target
from bench.rounds import OURS, Results, interleave
from bench.subject import Subject
from bench.workspace import Workspace

REFERENCE = "ONNX Runtime"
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

    def burst(self) -> float:
        """The median seconds of one call. The first burst starts the process."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # the empty reply reports it
            process.stdin.write(b"\n")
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
    subject: Subject, workspace: Workspace, engines: Iterable[str], threads: int, rounds: int
) -> tuple[Results[float], dict[str, Server]]:
    """The seconds of one call, and the servers, which have ended but still have their outputs."""
    command = partial(engine_command, "serve", subject, workspace)
    servers = {name: Server(partial(command, name), threads, subject.new_folder()) for name in engines}
    with ExitStack() as stack:
        turns = {name: stack.enter_context(closing(server)).burst for name, server in servers.items()}
        return interleave(turns, rounds, warm_up=1), servers


def inference(subject: Subject, rounds: int) -> Iterator[Row]:
    workspace = Workspace(subject)
    for threads, label in THREADS:
        results, servers = serve(subject, workspace, ENGINES, threads, rounds)
        errors = {
            name: relative_error(servers[name].outputs(), servers[REFERENCE].outputs())
            for name in results.samples
            if name != REFERENCE and REFERENCE in results.samples
        }
        yield Row(f"One inference, {label}", results, Target(1), errors=errors)


def first_result(subject: Subject, rounds: int) -> Iterator[Row]:
    workspace = Workspace(subject)

    def turn(engine: str) -> tuple[float, float]:
        *_, seconds, added_bytes = run(engine_command("first", subject, workspace, engine)).stdout.split()
        return float(seconds), float(added_bytes)

    results = interleave({name: partial(turn, name) for name in (OURS, REFERENCE)}, rounds, warm_up=1)
    yield Row("Import, load and first result", results.map(lambda sample: sample[0]), Target(3))
    yield Row("Peak memory added by those", results.map(lambda sample: sample[1]), Target(2), unit="bytes")
