"""Runs contestants as whole processes. Whatever goes wrong with one is a `Failure` with a one-line reason."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

# -P keeps the current folder and the script's off sys.path, so children see the installed buildtc.
PYTHON = (sys.executable, "-P")
ENVIRONMENT = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
# It ends by itself if its parent is killed.
_SPIN = "import os\nprint(flush=True)\nwhile os.getppid() == {parent}: sum(range(10_000))"


class Failure(Exception):
    """Something cannot be measured. The rest goes on."""


@dataclass(frozen=True)
class Finished:
    seconds: float
    stdout: str


def console_script(name: str) -> Path:
    """The command installed beside this interpreter."""
    path = Path(sys.executable).with_name(name)
    if not path.exists():
        raise Failure(f"not installed: there is no {path}")
    return path


def run(command: Command, cwd: Path | None = None, **variables: str) -> Finished:
    """Times a command from its start to its exit."""
    environment = ENVIRONMENT | variables
    start = time.perf_counter()
    process = subprocess.run(
        command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        raise exited(process.returncode, process.stderr or process.stdout)
    return Finished(seconds, process.stdout.decode())


@contextmanager
def every_core_busy() -> Iterator[list[int]]:
    """Keeps one process spinning on each CPU that this one may use, and gives their ids."""
    with ExitStack() as stack:
        ids = []
        for cpu in sorted(os.sched_getaffinity(0)):
            command = [*PYTHON, "-c", _SPIN.format(parent=os.getpid())]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            os.sched_setaffinity(process.pid, {cpu})
            assert process.stdout
            process.stdout.readline()
            ids.append(process.pid)
        yield ids


def exited(status: int, output: bytes) -> Failure:
    """A failure that quotes the last line to mention an error, or else the last line."""
    lines = output.decode(errors="replace").strip().splitlines() or ["no message"]
    errors = [line for line in lines if "error" in line.lower()]
    return Failure(f"exit status {status}: {(errors or lines)[-1].strip()[:300]}")
