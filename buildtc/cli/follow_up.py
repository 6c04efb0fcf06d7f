"""The command that `watch` runs after a build. It has a process group of its own, so that all of it can be ended."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

_GRACE_SECONDS = 2.0


class FollowUp:
    def __init__(self, words: Sequence[str], spare_stdout: bool) -> None:
        self._words, self._stdout = words, sys.stderr if spare_stdout else None
        self._process: subprocess.Popen[bytes] | None = None

    def restart(self) -> None:
        self.stop()
        if self._words:
            try:
                self._process = subprocess.Popen(self._words, stdout=self._stdout, start_new_session=True)
            except OSError as error:
                print(f"error: cannot run {self._words[0]}: {error.strerror}. Check the command.", file=sys.stderr)

    def check(self) -> None:
        """Says so, once, if it has failed."""
        if self._process and (status := self._process.poll()) is not None:
            if status:
                print(f"{self._words[0]} ended with status {status}.", file=sys.stderr)
            self.stop()

    def stop(self) -> None:
        if process := self._process:
            try:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGTERM)
                    process.wait(_GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                self._process = None
