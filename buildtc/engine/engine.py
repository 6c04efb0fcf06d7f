"""Runs the actions whose keys the cache has not seen, and no others.

Keys hold the digests of inputs, so a stage whose output comes out unchanged stops the rebuild there. A hit
is believed without reading its blobs. If one later proves bad, the build starts again and checks every hit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgpack

from buildtc.artifacts.blobs import Blob, sha256
from buildtc.cache import files
from buildtc.cache.store import BadRead, Store
from buildtc.engine.actions import Action, Result
from buildtc.engine.tasks import Future, Loop
from buildtc.errors import BuildtcError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.tasks import Routine
    from buildtc.engine.workers import Workers

_ATTEMPTS = 4

# Told how many actions have finished, how many are known, and the titles of those that are running.
Progress = Callable[[int, int, Sequence[str]], None]


class Engine:
    def __init__(self, store: Store, jobs: int, progress: Progress) -> None:
        self.store, self._jobs, self._progress = store, jobs, progress
        self.outcomes: dict[str, tuple[str, str]] = {}  # By key: the stage's name, and "run" or "cached".
        self._workers: Workers | None = None
        self._start_over(check_hits=False)

    def build(self, goal: Callable[[], Routine]) -> Any:
        """The value of the coroutine that `goal` makes."""
        for _ in range(_ATTEMPTS):
            try:
                return self._loop.run(goal(), self._wait)
            except BadRead as bad_read:
                cause = str(bad_read)
                self._start_over(check_hits=True)
            finally:
                if self._workers:
                    self._workers.close()
                    self._workers = None
        raise BuildtcError(f"{cause}, again and again. Build once nothing else is writing to it.")

    def spawn(self, routine: Routine) -> Future:
        return self._loop.spawn(routine)

    def source(self, path: str) -> Blob:
        """A file as an input. It is copied into the cache only if an action that reads it has to run."""
        if path not in self._sources:
            blob = self._sources[path] = files.identify(self.store, path)
            self._origins[blob] = path
        return self._sources[path]

    def submit(self, action: Action) -> Future:
        """The future of the action's Result. Equal actions share one."""
        key = sha256(msgpack.packb(action.description()))
        if key in self._futures:
            return self._futures[key]
        future = self._futures[key] = Future()
        record = self.store.recall("ac", key)
        result = Result(record) if record else None
        if result and (not self._check_hits or all(map(self.store.holds, result.outputs.values()))):
            self.outcomes.setdefault(key, (action.stage.name, "cached"))
            self._loop.resolve(future, result)
            return future
        for blob in action.inputs.values():
            if blob in self._origins:
                files.take_in(self.store, self._origins.pop(blob), blob)
        if self._workers is None:
            from buildtc.engine.workers import Workers

            self._workers = Workers(self.store, self._jobs)
        self._workers.submit(key, action)
        return future

    def _wait(self) -> None:
        assert self._workers
        finished = self._workers.wait()
        for key, action, record in finished:
            self.store.remember("ac", key, record)  # After its blobs, which the worker wrote.
            self.outcomes[key] = (action.stage.name, "run")
            self._loop.resolve(self._futures[key], Result(record))
        known = len(self._futures)
        self._progress(known - self._workers.unfinished(), known, self._workers.titles())

    def _start_over(self, check_hits: bool) -> None:
        self._check_hits = check_hits
        self._loop = Loop()
        self._futures: dict[str, Future] = {}
        self._sources: dict[str, Blob] = {}
        self._origins: dict[Blob, str] = {}
