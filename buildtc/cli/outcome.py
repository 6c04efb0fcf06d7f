"""What one build came to, told to people on stderr and to programs on stdout."""

from __future__ import annotations

import os
import sys
import time

from buildtc.errors import describe
from buildtc.stages import STAGES, TEST_FAILED, TEST_PASSED, TEST_SKIPPED
from buildtc.workspace.root import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.artifacts.blobs import Blob


class Outcome:
    def __init__(self) -> None:
        self.started_ns = time.time_ns()
        self.actions = {stage.name: {"run": 0, "cached": 0} for stage in STAGES}
        self.outputs: dict[str, dict[str, Any]] = {}
        self.errors: list[BaseException] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.tests: list[dict[str, Any]] | None = None
        self.would_run: list[dict[str, Any]] | None = None  # Of a dry run.
        self.sources: dict[str, Blob] = {}

    @property
    def ok(self) -> bool:
        return not self.errors and not self._count(TEST_FAILED)

    def report(self, workspace: Workspace | None, as_json: bool) -> None:
        seconds = (time.time_ns() - self.started_ns) / 1e9
        lines = [f"error: {describe(error)}" for error in self.errors] + [f"note: {note}" for note in self.notes]
        lines += [f"warning: {warning}" for warning in self.warnings]
        for label, output in self.outputs.items():
            if "omitted" in output:
                lacking = ", ".join(output["omitted"])
                lines.append(f"note: {label} now lacks the targets {lacking}. Build without --target to have them.")
        if not as_json and workspace:
            lines += self._lines(workspace, seconds)
        sys.stderr.write("".join(f"{line}\n" for line in lines))
        sys.stderr.flush()
        if as_json:
            import json

            print(json.dumps(self._record(seconds)), flush=True)

    def _count(self, status: str) -> int:
        return sum(test["status"] == status for test in self.tests or ())

    def _record(self, seconds: float) -> dict[str, object]:
        record = {"ok": self.ok, "seconds": round(seconds, 3), "actions": self.actions, "outputs": self.outputs}
        record |= {name: v for name, v in (("tests", self.tests), ("would_run", self.would_run)) if v is not None}
        failures = [_test_line(test) for test in self.tests or () if test["status"] == TEST_FAILED]
        return record if self.ok else record | {"error": "\n".join([*map(describe, self.errors), *failures])}

    def _lines(self, workspace: Workspace, seconds: float) -> list[str]:
        run, cached = (sum(count[outcome] for count in self.actions.values()) for outcome in ("run", "cached"))
        actions = f"{run} action{'s' * (run != 1)}"
        if self.would_run is not None:
            from buildtc.cli.explain import entry_line

            lines = [f"{entry['label']}: {entry_line(entry, 'would run')}" for entry in self.would_run]
            return lines if self.errors else [*lines, f"Dry run: {actions} would run, {cached} cached."]
        root = f"{os.path.relpath(workspace.root, workspace.path(workspace.current_package))}/".removeprefix("./")
        lines = [
            f"{label} -> {', '.join(root + file['path'] for file in output.get('files', [output]))}"
            for label, output in self.outputs.items()
        ]
        if not self.errors:
            lines.append(f"Built in {seconds:.2f} s: {actions} run, {cached} cached.")
        if self.tests:
            counts = ", ".join(f"{self._count(status)} {status}" for status in (TEST_PASSED, TEST_FAILED, TEST_SKIPPED))
            lines += [*map(_test_line, self.tests), f"Tests: {counts}."]
        return lines


def _test_line(test: dict[str, Any]) -> str:
    status = f"{test['status'].upper()}{' (cached)' * test['cached']}"
    return f"{test['label']} on {test['target']}: {status}: {test['message']}"
