"""Runs actions in forked worker processes, started as they are needed. A worker's crash is an ordinary error."""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import msgpack

from buildtc.artifacts.blobs import Blob
from buildtc.cache.store import BadRead, Store
from buildtc.engine.actions import Action
from buildtc.errors import BuildtcError, describe

_TICK_SECONDS = 0.1  # How often a waiting build can redraw its progress.
_GRACE_SECONDS = 1.0  # For a busy worker to clean up after it is told to stop.


class _Worker:
    def __init__(self, store: Store, others: list[_Worker]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        inherited = [worker.connection for worker in (self, *others)]
        self.process = context.Process(target=_serve, args=(store, theirs, inherited), daemon=True)
        self.process.start()
        theirs.close()
        self.imported: set[str] = set()
        self.job: tuple[str, Action] | None = None


class Workers:
    def __init__(self, store: Store, limit: int) -> None:
        self._store, self._limit = store, limit
        self._workers: list[_Worker] = []
        self._queue: deque[tuple[str, Action]] = deque()

    def submit(self, key: str, action: Action) -> None:
        self._queue.append((key, action))
        self._dispatch()

    def wait(self) -> list[tuple[str, Action, dict[str, Any]]]:
        """The actions that finish within a tick, each with its key and its record."""
        busy = {worker.connection: worker for worker in self._workers if worker.job}
        finished = []
        ready = wait(list(busy), _TICK_SECONDS)
        for worker in (worker for connection, worker in busy.items() if connection in ready):
            assert worker.job
            key, action = worker.job
            try:
                reply = msgpack.unpackb(worker.connection.recv_bytes())
            except (EOFError, OSError):
                raise _crashed(worker, action) from None
            worker.job = None
            if "bad_read" in reply:
                raise BadRead(reply["bad_read"])
            if "error" in reply:
                raise BuildtcError(f"{action.place}: {reply['error']}")
            finished.append((key, action, reply))
        self._dispatch()
        return finished

    def unfinished(self) -> int:
        return len(self._queue) + len(self.titles())

    def titles(self) -> list[str]:
        return [worker.job[1].title for worker in self._workers if worker.job]

    def close(self) -> None:
        for worker in self._workers:
            worker.connection.close()
            if worker.job:
                worker.process.terminate()
        for worker in self._workers:
            worker.process.join(_GRACE_SECONDS)
            worker.process.kill()
            worker.process.join()

    def _dispatch(self) -> None:
        while self._queue:
            idle = [worker for worker in self._workers if not worker.job]
            if not idle and len(self._workers) >= self._limit:
                return
            if not idle:
                idle.append(_Worker(self._store, self._workers))
                self._workers += idle
            key, action = self._queue.popleft()
            tools = set(action.stage.tools)
            worker = max(idle, key=lambda worker: len(worker.imported & tools))
            worker.job = (key, action)
            worker.imported |= tools
            request = (action.stage.module, {**action.params, **action.unkeyed}, action.inputs)
            try:
                worker.connection.send_bytes(msgpack.packb(request))
            except OSError:
                raise _crashed(worker, action) from None


def _crashed(worker: _Worker, action: Action) -> BuildtcError:
    worker.process.join(_GRACE_SECONDS)
    status = worker.process.exitcode or 0
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return BuildtcError(
        f"{action.place}: the worker that ran the {action.stage.name} stage died ({cause}). "
        "If memory ran out, build again with a smaller -j."
    )


def _serve(store: Store, connection: Connection, inherited: list[Connection]) -> None:
    for other in inherited:  # Or the workers would keep each other alive after the build is killed.
        other.close()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))  # Unwinds, so that scratch folders are removed.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # No stage uses BLAS, whose threads spin as they start.
    gc.set_threshold(50_000)  # Stages make many small objects, and few cycles.
    gc.enable()
    try:
        while True:
            connection.send_bytes(msgpack.packb(_execute(store, *msgpack.unpackb(connection.recv_bytes()))))
    except (EOFError, OSError):
        return


def _execute(store: Store, module: str, params: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        contents = {name: store.read(Blob(*fields)) for name, fields in inputs.items()}
        value, outputs = importlib.import_module(module).run(params, contents)
        return {"value": value, "outputs": {name: store.put(content) for name, content in outputs.items()}}
    except BadRead as error:
        return {"bad_read": str(error)}
    except (BuildtcError, OSError, MemoryError) as error:
        return {"error": describe(error)}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return {"error": f"a fault in buildtc, at {frame.filename}:{frame.lineno}: {error!r}. Please report it."}
