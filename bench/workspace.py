"""A throwaway buildtc workspace with one model and its own empty cache, built as a user would build it."""

import json
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from bench.processes import ENVIRONMENT, PYTHON, Command, Failure, console_script, run
from bench.subject import Subject

LABEL = "//:model"


@dataclass(frozen=True)
class Build:
    seconds: float  # of the whole process
    ran: dict[str, int]  # how many actions ran, for each stage that ran any
    artifact: Path
    digest: str


class Workspace:
    def __init__(self, subject: Subject, bounded: bool = False, precision: str | None = None) -> None:
        self._root = subject.new_folder()
        self._cache = subject.new_folder()
        self.model = self._root / "model.onnx"
        shutil.copyfile(subject.original if bounded else subject.model, self.model)
        cpu = f", cpu = {json.dumps(subject.cpu)}" if subject.cpu else ""
        reduced = f", precision = {json.dumps(precision)}" if precision else ""
        sizes = {**subject.dims, **{name: f"up_to({most})" for name, most in subject.bounds.items()}} if bounded else {}
        dims = ", ".join(f"{json.dumps(name)}: {size}" for name, size in sizes.items())
        (self._root / "buildtc.toml").touch()
        (self._root / "BUILD").write_text(
            f'cpu_target(name = "cpu"{cpu})\n'
            f'model(name = "model", src = "model.onnx", targets = [":cpu"], dims = {{{dims}}}{reduced})\n'
        )

    @cached_property
    def first_build(self) -> Build:
        """The cold build, made when it is first asked for."""
        return self.build()

    def build(self) -> Build:
        command: Command = [console_script("buildtc"), "build", LABEL, "--json"]
        finished = run(command, self._root, BUILDTC_CACHE=str(self._cache))
        summary = json.loads(finished.stdout)
        ran = {stage: counts["run"] for stage, counts in summary["actions"].items() if counts["run"]}
        output = summary["outputs"][LABEL]
        return Build(finished.seconds, ran, self._root / output["path"], output["digest"])

    @contextmanager
    def watching(self) -> Iterator[IO[bytes]]:
        """The lines of a running `buildtc watch --json`."""
        command: Command = [console_script("buildtc"), "watch", LABEL, "--json"]
        environment = ENVIRONMENT | {"BUILDTC_CACHE": str(self._cache)}
        with subprocess.Popen(
            command, cwd=self._root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout
            try:
                yield process.stdout
            finally:
                process.terminate()


def compile_bytecode() -> None:
    """Gives a checkout, and every contestant's libraries, the bytecode that pip would. Without it, and with
    PYTHONDONTWRITEBYTECODE set, every process would be timed compiling them. The rows report a missing buildtc."""
    with suppress(Failure):
        run([*PYTHON, "-c", "import buildtc, compileall; compileall.compile_dir(buildtc.__path__[0])"])
    if os.access(packages := sysconfig.get_path("purelib"), os.W_OK):
        with suppress(Failure):  # Some packages ship files that are not valid Python.
            run([*PYTHON, "-m", "compileall", "-qq", "-j0", packages])
