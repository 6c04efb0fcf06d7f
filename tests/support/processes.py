"""Waiting for, and looking at, the processes that a test has started."""

import json
import queue
import signal
import threading
import time
from pathlib import Path

from support.projects import Report


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def children(process):
    return [int(child) for task in Path(f"/proc/{process}/task").glob("*/children") for child in _read(task).split()]


def descendants(process):
    return [inner for child in children(process) for inner in (child, *descendants(child))]


def is_alive(process):
    return _read(Path(f"/proc/{process}/stat")).rpartition(")")[2][:2] not in ("", " Z")


def resident_bytes(process):
    return int(_read(Path(f"/proc/{process}/statm")).split()[1]) * 4096


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""


class Watch:
    """A running `buildtc watch --json`."""

    def __init__(self, project, *args, then=()):
        self.log = project.cache.with_name(f"watch-{time.time_ns()}.log")
        with self.log.open("w") as log:
            self.process = project.start("watch", *(args or ["//..."]), "--json", "--", *then, stderr=log)
        self._lines = queue.Queue()
        threading.Thread(target=lambda: [*map(self._lines.put, self.process.stdout)], daemon=True).start()

    def next(self, seconds=60):
        return Report(json.loads(self._lines.get(timeout=seconds)))

    def until(self, condition):
        while not condition(report := self.next()):
            pass
        return report

    def is_silent(self, seconds=0.5):
        time.sleep(seconds)
        return self._lines.empty()

    def stop(self):
        started = descendants(self.process.pid)
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(20) == 130
        assert not any(map(is_alive, started))
        assert "Traceback" not in self.log.read_text()
