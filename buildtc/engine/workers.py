"""The local executor: forked worker processes, started as they are needed. A worker's crash is an ordinary error."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import msgpack

from buildtc.cache.store import BadRead, Store
from buildtc.engine.actions import Action, Stage
from buildtc.engine.executor import Finished
from buildtc.engine.worker import serve
from buildtc.errors import BuildtcError, DiskFull

_TICK_SECONDS = 0.05  # How often a waiting build can redraw its progress.
_LINGER_SECONDS = 0.2  # An unwanted action that ends this soon does not cost a warm worker.
_GRACE_SECONDS = 1.0  # For a busy worker to clean up after it is told to stop.


class _Worker:
    def __init__(self, store: Store, others: list[_Worker], stages: Sequence[Stage]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        inherited = [worker.connection for worker in (self, *others)]
        preload = [stage.module for stage in stages]
        self.process = context.Process(target=serve, args=(store, theirs, inherited, preload), daemon=True)
        self.process.start()
        theirs.close()
        self.stages = set(stages)  # Those that it has run, or gets ready for.
        self.job: tuple[str, Action] | None = None
        self.start_ns = 0

    def readiness(self, stage: Stage) -> tuple[bool, int]:
        return stage in self.stages, len({tool for known in self.stages for tool in known.tools} & set(stage.tools))


class Workers:
    """`expected` has the stages that most builds go through, in order. The first of them leave cores idle, so while
    one runs, a spare worker imports what the later ones need."""

    def __init__(self, store: Store, limit: int, expected: Sequence[Stage] = ()) -> None:
        self._store, self._limit, self._expected = store, limit, expected
        self._workers: list[_Worker] = []
        self._queue: deque[tuple[str, Action, Mapping[str, str]]] = deque()

    def warm_up(self, count: int, stages: Sequence[Stage] = ()) -> None:
        """Starts workers until there are `count`, which get ready for those stages while they have nothing to do."""
        while len(self._workers) < min(count, self._limit):
            self._workers.append(_Worker(self._store, self._workers, stages))

    def submit(self, key: str, action: Action, origins: Mapping[str, str]) -> None:
        self._queue.append((key, action, origins))
        self._dispatch()

    def wait(self, also: Sequence[Connection] = ()) -> list[Finished]:
        self._look_ahead()
        busy = {worker.connection: worker for worker in self._workers if worker.job}
        ready = wait([*busy, *also], _TICK_SECONDS)
        finished = [self._receive(worker) for connection, worker in busy.items() if connection in ready]
        self._dispatch()
        return finished

    def titles(self) -> list[str]:
        return [worker.job[1].title for worker in self._workers if worker.job]

    def cancel(self) -> None:
        self._queue.clear()
        deadline = time.monotonic() + _LINGER_SECONDS
        while self.titles() and time.monotonic() < deadline:
            self.wait()
        self._dismiss([worker for worker in self._workers if worker.job])

    def close(self) -> None:
        self._dismiss(list(self._workers))

    def _look_ahead(self) -> None:
        running = {worker.job[1].stage for worker in self._workers if worker.job}
        known = {stage for worker in self._workers for stage in worker.stages}
        first = next((n for n, stage in enumerate(self._expected) if stage in running and stage.analysis), None)
        if first is not None and (later := [stage for stage in self._expected[first:] if stage not in known]):
            self.warm_up(len(self._workers) + 1, later)

    def _dismiss(self, workers: list[_Worker]) -> None:
        for worker in workers:
            worker.connection.close()
            if worker.job:
                worker.process.terminate()
            else:
                worker.process.kill()  # It has nothing to clean up.
        for worker in workers:
            worker.process.join(_GRACE_SECONDS)
            worker.process.kill()
            worker.process.join()
            self._workers.remove(worker)

    def _receive(self, worker: _Worker) -> Finished:
        assert worker.job
        key, action = worker.job
        try:
            outcome = outcome_of(action, msgpack.unpackb(worker.connection.recv_bytes()))
        except (EOFError, OSError):
            self._dismiss([worker])
            outcome = _crashed(worker.process.exitcode or 0, action)
        worker.job = None
        return Finished(key, outcome, f"worker {worker.process.pid}", worker.start_ns, time.time_ns())

    def _dispatch(self) -> None:
        while self._queue:
            idle = [worker for worker in self._workers if not worker.job]
            if not idle and len(self._workers) >= self._limit:
                return
            if fresh := not idle:
                self.warm_up(len(self._workers) + 1)
                idle = self._workers[-1:]
            _, action, origins = self._queue[0]
            worker = max(idle, key=lambda worker: worker.readiness(action.stage))
            worker.start_ns = time.time_ns()
            try:
                worker.connection.send_bytes(msgpack.packb(request_of(action, origins)))
            except OSError:
                if not fresh:  # It died while idle, so no action is to blame.
                    self._dismiss([worker])
                    continue
            worker.job = self._queue.popleft()[:2]
            worker.stages.add(action.stage)


def request_of(action: Action, origins: Mapping[str, str]) -> tuple[object, ...]:
    paths = {name: os.fsencode(path) for name, path in origins.items()}
    return action.stage.module, {**action.params, **action.unkeyed}, action.inputs, paths


def outcome_of(action: Action, reply: dict[str, Any]) -> dict[str, Any] | Exception:
    if "bad_read" in reply:
        return BadRead(reply["bad_read"])
    if "full" in reply:
        return DiskFull(f"{action.place}: {reply['error']}", os.fsdecode(reply["full"]))
    return BuildtcError(f"{action.place}: {reply['error']}") if "error" in reply else reply


def _crashed(status: int, action: Action) -> BuildtcError:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return BuildtcError(
        f"{action.place}: the worker that ran the {action.stage.name} stage died ({cause}). "
        "If memory ran out, build again with a smaller -j."
    )
