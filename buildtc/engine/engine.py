"""Runs the actions whose keys the cache has not seen, and no others.

Keys hold the digests of inputs, so a stage whose output comes out unchanged stops the rebuild there. A hit
is believed without reading its blobs. If one later proves bad, the build starts again and checks every hit.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Sequence

import msgpack

from buildtc.artifacts.blobs import Blob, sha256
from buildtc.cache import files, leases
from buildtc.cache.store import RESULTS, BadRead, Store
from buildtc.engine.actions import Action, Result
from buildtc.engine.tasks import Future, Loop
from buildtc.errors import BuildtcError, DiskFull

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.executor import Executor, Finished
    from buildtc.engine.tasks import Routine

RUN, CACHED, FAILED = "run", "cached", "failed"
_ATTEMPTS = 4
_UNKNOWN = -1  # The size of a blob that a dry run did not make.

# Told how many actions have finished, how many are known, and the titles of those that are running.
Progress = Callable[[int, int, Sequence[str]], None]


class Undecided(BuildtcError):
    """A dry run cannot tell what follows, since that depends on what an action would make."""


class Step:
    """What became of one action. The `outcome` is None until it has one."""

    def __init__(self, key: str, action: Action) -> None:
        self.key, self.action = key, action
        self.outcome: str | None = None
        self.result: Result | None = None
        self.runs: list[Finished] = []


class Engine:
    """One build. It closes the workers that it starts, and leaves an `executor` that it was given ready for more.

    With `keep_going`, failures collect in `errors`. With `verify`, every result is made afresh and compared with the
    cache's, or with a second one. A `dry_run` runs only analysis, and counts the other misses as run.
    """

    def __init__(
        self,
        store: Store,
        jobs: int,
        progress: Progress,
        executor: Executor | None = None,
        *,
        keep_going: bool = False,
        verify: bool = False,
        dry_run: bool = False,
    ) -> None:
        self.store, self._jobs, self._progress = store, jobs, progress
        self._executor, self._borrowed = executor, executor is not None
        self.keep_going, self.verify, self.dry_run = keep_going, verify, dry_run
        self.started_ns = time.time_ns()
        self.steps: dict[str, Step] = {}
        self._lease: int | None = None
        self._start_over(check_hits=False)

    def build(self, goal: Callable[[], Routine]) -> Any:
        """The value of the coroutine that `goal` makes."""
        try:
            for _ in range(_ATTEMPTS):
                try:
                    return self._loop.run(goal(), self._wait)
                except BadRead as bad_read:
                    failure: Exception = BuildtcError(f"{bad_read}, again and again. Build once nothing writes to it.")
                except (DiskFull, OSError) as error:
                    if not self._make_room(failure := error):
                        raise
                if self._executor:
                    self._executor.cancel()
                self._start_over(check_hits=True)
            raise failure
        finally:
            if self._executor and not self._borrowed:
                self._executor.close()
                self._executor = None
            if self._lease is not None:
                os.close(self._lease)
                self._lease = None

    def spawn(self, routine: Routine) -> Future:
        return self._loop.spawn(routine)

    def tolerate(self, error: Exception) -> None:
        """Raises the error, unless the build is to go on without what failed."""
        if isinstance(error, Undecided):
            return
        if not self.keep_going or self._fills_cache(error):
            raise error
        if error not in self.errors:
            self.errors.append(error)

    def source(self, path: str) -> Blob:
        """A file as an input. It stays where it is, and whatever reads it checks that it is still the same."""
        if path not in self.sources:
            blob = self.sources[path] = files.identify(self.store, path)
            self._origins[blob] = path
        return self.sources[path]

    def submit(self, action: Action) -> Future:
        """The future of the action's Result. Equal actions share one."""
        key = sha256(msgpack.packb(action.description()))
        step = self.steps.get(key) or self.steps.setdefault(key, Step(key, action))
        self.log.append((action, step))
        if key in self._futures:
            return self._futures[key]
        record = self.store.recall(RESULTS, key)
        result = Result(record) if record else None
        if result and self.verify:
            self._expected[key] = result
        elif result and (not self._check_hits or all(map(self.store.holds, result.outputs.values()))):
            self._futures[key] = Future()
            self._finish(step, step.outcome or CACHED, result)
            return self._futures[key]
        unknown = any(blob.size == _UNKNOWN for blob in action.inputs.values())
        if self.dry_run and (unknown or not action.stage.analysis):
            self._futures[key] = Future()
            self._foresee(step)
        else:
            self._start(step)
            self._futures[key] = Future()
        return self._futures[key]

    def _start(self, step: Step) -> None:
        if self._lease is None:
            self._lease = leases.take(self.store.folder, self.started_ns, self.store.file_mode)
        if self._executor is None:
            from buildtc.engine.workers import Workers

            self._executor = Workers(self.store, self._jobs)
        origins = {name: self._origins[blob] for name, blob in step.action.inputs.items() if blob in self._origins}
        self._executor.submit(step.key, step.action, origins)
        self._unfinished += 1

    def _foresee(self, step: Step) -> None:
        if step.action.stage.analysis:
            step.outcome = RUN
            self._loop.fail(self._futures[step.key], Undecided())
            return
        result = Result({"value": (), "outputs": {}})
        result.outputs = _Unmade(step.key)
        self._finish(step, RUN, result)

    def _finish(self, step: Step, outcome: str, result: Result) -> None:
        step.outcome, step.result = outcome, result
        self._loop.resolve(self._futures[step.key], result)

    def _wait(self) -> None:
        assert self._executor
        for finished in self._executor.wait():
            self._unfinished -= 1
            step = self.steps[finished.key]
            step.runs.append(finished)
            if isinstance(finished.outcome, BadRead):
                raise finished.outcome
            error = (
                finished.outcome if isinstance(finished.outcome, Exception) else self._accept(step, finished.outcome)
            )
            if error:
                step.outcome = FAILED
                self._loop.fail(self._futures[step.key], error)
        known = len(self._futures)
        self._progress(known - self._unfinished, known, self._executor.titles())

    def _accept(self, step: Step, record: dict[str, Any]) -> Exception | None:
        result, lasts = Result(record), step.action.stage.lasts(record["value"])
        if lasts:
            self.store.remember(RESULTS, step.key, record)  # After its blobs, which the executor wrote.
        if self.verify and lasts:
            expected = self._expected.setdefault(step.key, result)
            if expected is result:
                self._start(step)
                return None
            if difference := _difference(expected, result):
                return BuildtcError(
                    f"{step.action.place}: --verify: {step.action.title} gave a different {difference} when it was "
                    "redone. The cache now has the new result. Make it depend on nothing but its declared inputs."
                )
        self._finish(step, RUN, result)
        return None

    def _fills_cache(self, error: Exception) -> bool:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return str(error.filename).startswith(self.store.folder)
        return isinstance(error, DiskFull) and error.path.startswith(self.store.folder)

    def _make_room(self, error: Exception) -> bool:
        """If the cache's disk is full, gives up the older half of the cache."""
        if not self._fills_cache(error):
            return False
        from buildtc.cache import upkeep

        try:
            size = sum(entry.size for entry in upkeep.entries(self.store.folder))
            return upkeep.trim(self.store, size // 2, self.started_ns)[0] > 0
        except OSError:
            return False

    def _start_over(self, check_hits: bool) -> None:
        self._check_hits = check_hits
        self._loop = Loop(self.tolerate)
        self._futures: dict[str, Future] = {}
        self._expected: dict[str, Result] = {}
        self._unfinished = 0
        self._origins: dict[Blob, str] = {}
        self.sources: dict[str, Blob] = {}
        self.errors: list[Exception] = []
        self.log: list[tuple[Action, Step]] = []  # Every action as it was submitted, equal ones too.


class _Unmade(dict[str, Blob]):
    """The outputs of an action that did not run. No result in the cache was made from them."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __missing__(self, name: str) -> Blob:
        return self.setdefault(name, Blob(f"{self._key}/{name}", _UNKNOWN, ""))


def _difference(old: Result, new: Result) -> str | None:
    names = [name for name in old.outputs | new.outputs if old.outputs.get(name) != new.outputs.get(name)]
    return ", ".join(names) or ("result" if msgpack.packb(old.value) != msgpack.packb(new.value) else None)
