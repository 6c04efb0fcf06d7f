"""Runs the actions whose keys the cache has not seen, and no others.

Keys hold the digests of inputs, so a stage whose output comes out unchanged stops the rebuild there. A hit
is believed without reading its blobs. If one later proves bad, the build starts again and checks every hit.
"""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Iterable, Sequence

import msgpack

from buildtc.artifacts.blobs import Blob, sha256
from buildtc.cache import files, leases
from buildtc.cache.store import BadRead, Store
from buildtc.engine.actions import LOCAL, Action, Result, Stage, Step
from buildtc.engine.results import Results
from buildtc.engine.sharing import UNUSABLE, Sharing
from buildtc.engine.tasks import Future, Loop
from buildtc.errors import BuildtcError, DiskFull

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.executor import Executor, Finished
    from buildtc.engine.tasks import Routine
    from buildtc.workspace.remotes import Remotes

RUN, CACHED, FAILED = "run", "cached", "failed"
_ATTEMPTS = 4
_UNKNOWN = -1  # The size of a blob that a dry run did not make.

# Told how many actions have finished, how many are known, and the titles of those that are running.
Progress = Callable[[int, int, Sequence[str]], None]


class Undecided(BuildtcError):
    """A dry run cannot tell what follows, since that depends on what an action would make."""


class _Doubt(Exception):
    """An action failed, and what other machines made may be to blame."""


class Engine:
    """One build. It closes the workers that it starts, and leaves an `executor` that it was given ready for more.

    With `keep_going`, failures collect in `errors`. With `verify`, every result is made afresh and compared with the
    cache's, or with a second one. A `dry_run` runs only analysis, and counts the other misses as run.
    What goes wrong with `remotes`, and does not stop the build, collects in `warnings`. Its own workers get ready
    for the `expected` stages ahead of time.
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
        remotes: Remotes | None = None,
        expected: Sequence[Stage] = (),
    ) -> None:
        self.store, self._jobs, self._progress, self._expected_stages = store, jobs, progress, expected
        self._local, self._borrowed = executor, executor is not None
        self._executor: Executor | None = None  # The local one, or a cluster in front of it.
        self.remotes, self.results = remotes, Results(store, remotes)
        self._sharing = Sharing(store, remotes, self.results, self._take_lease) if remotes and remotes.cache else None
        self.warnings: list[str] = []
        self.keep_going, self.verify, self.dry_run = keep_going, verify, dry_run
        self.started_ns = time.time_ns()
        self.steps: dict[str, Step] = {}
        self._lease: int | None = None
        self._start_over(check_hits=False)

    def build(self, goal: Callable[[], Routine]) -> Any:
        """The value of the coroutine that `goal` makes."""
        succeeded = False
        try:
            for _ in range(_ATTEMPTS):
                try:
                    value = self._loop.run(goal(), self._wait)
                    self._finish_uploads()
                    succeeded = not self.errors
                    return value
                except BadRead as bad_read:
                    failure: Exception = BuildtcError(f"{bad_read}, again and again. Build once nothing writes to it.")
                except (DiskFull, OSError) as error:
                    if not self._make_room(failure := error):
                        raise
                except BuildtcError:
                    self._finish_uploads()
                    raise
                except (_Doubt, LookupError, TypeError, ValueError, AttributeError):
                    if not (self._sharing and self._sharing.has_been_believed):
                        raise
                    self._sharing.stop_reading()
                    failure = BuildtcError(f"the remote cache: {UNUSABLE}. Build with --remote-cache ''.")
                if self._executor:
                    self._executor.cancel()
                self._start_over(check_hits=True)
            raise failure
        finally:
            self._close(succeeded)

    def _close(self, succeeded: bool) -> None:
        if self._sharing:
            self.warnings += self._sharing.close(succeeded)
        if self._executor and self._executor is not self._local:
            self._executor.close()
        if self._local and not self._borrowed:
            self._local.close()
            self._local = None
        self._executor = None
        if self._lease is not None:
            leases.release(self._lease)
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
            blob = self.sources[path] = files.identify(self.store, path, afresh=self._check_hits or self.verify)
            self._origins[blob] = path
        return self.sources[path]

    def submit(self, action: Action) -> Future:
        """The future of the action's Result. Equal actions share one."""
        key = sha256(msgpack.packb(action.description()))
        step = self.steps.get(key) or self.steps.setdefault(key, Step(key, action))
        self.log.append((action, step))
        if key in self._futures:
            return self._futures[key]
        step.action = action  # After a restart, what the key leaves out may have been put right.
        future = self._futures[key] = Future()
        record = self.results.recall(key)
        if record and self._check_hits and not self.verify:
            record = record if all(map(self.store.holds, Result(record).outputs.values())) else None
        if record or not self._sharing or _is_unknown(action) or not self._sharing.will_ask(step):
            self._decide(step, record)
        return future

    async def bring(self, blobs: Iterable[Blob]) -> None:
        """Downloads those of the blobs that only a remote cache has so far."""
        for download in [self._sharing.download(blob) for blob in self._absent(blobs)] if self._sharing else ():
            await download

    def _decide(self, step: Step, record: dict[str, Any] | None) -> None:
        if record and not self.verify:
            self.results.use(step.key, record)
            if self._sharing:
                self._sharing.offer(step, record, fresh=False)
            self._finish(step, step.outcome or CACHED, Result(record))
            return
        if record:
            self._expected[step.key] = Result(record)
        if self.dry_run and (_is_unknown(step.action) or not step.action.stage.analysis):
            self._foresee(step)
        elif self._absent(step.action.inputs.values()):
            self._loop.spawn(self._bring_and_start(step))
        else:
            self._start(step)

    async def _bring_and_start(self, step: Step) -> None:
        await self.bring(step.action.inputs.values())
        self._start(step)

    def _start(self, step: Step) -> None:
        self._take_lease()
        if self._local is None:
            from buildtc.engine.workers import Workers

            self._local = Workers(self.store, self._jobs, self._expected_stages)
        if self._executor is None and self.remotes and self.remotes.scheduler and not self.dry_run:
            from buildtc.engine.cluster import Cluster

            address, timeout = self.remotes.scheduler, self.remotes.timeout
            self._executor = Cluster(self._local, self.store, address, timeout, self.warnings)
        self._executor = self._executor or self._local
        origins = {name: self._origins[blob] for name, blob in step.action.inputs.items() if blob in self._origins}
        self._executor.submit(step.key, step.action, origins)
        self._unfinished += 1

    def _take_lease(self) -> None:
        if self._lease is None:
            self.store.prepare()
            self._lease = leases.take(self.store.folder, self.started_ns, self.store.file_mode)

    def _absent(self, blobs: Iterable[Blob]) -> list[Blob]:
        return [blob for blob in blobs if blob not in self._origins and self._sharing and self._sharing.lacks(blob)]

    def _finish_uploads(self) -> None:
        if self._sharing:
            self._sharing.finish_uploads(self.log)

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
        sharing, executor = self._sharing, self._executor if self._unfinished else None
        if sharing:
            sharing.ask(self.log, with_blobs=self._check_hits and not self.verify)
        for finished in executor.wait(sharing.connections if sharing else ()) if executor else ():
            self._receive(finished)
        for step, record in sharing.answers(block=not executor) if sharing else ():
            self._decide(step, record)
        known, titles = len(self._futures), executor.titles() if executor else ["asking the remote cache"]
        self._progress(known - self._unfinished - (len(sharing.lookups) if sharing else 0), known, titles)

    def _receive(self, finished: Finished) -> None:
        self._unfinished -= 1
        step = self.steps[finished.key]
        step.runs.append(finished)
        if isinstance(finished.outcome, BadRead):
            raise finished.outcome
        if isinstance(finished.outcome, dict):
            error = self._accept(step, finished.outcome, finished.origin)
        elif self._is_doubtful(step, error := finished.outcome):
            raise _Doubt
        if error:
            step.outcome = FAILED
            self._loop.fail(self._futures[step.key], error)

    def _is_doubtful(self, step: Step, error: Exception) -> bool:
        believed = bool(self._sharing and self._sharing.has_been_believed)
        return believed and step.action.stage.reach != LOCAL and not isinstance(error, DiskFull)

    def _accept(self, step: Step, record: dict[str, Any], origin: str | None) -> Exception | None:
        result, lasts = Result(record), step.action.stage.lasts(record["value"])
        if lasts:  # After its blobs, which the executor wrote.
            vouchers = self.results.inherited(step.action) | ({(origin, None)} if origin else set())
            self.results.use(step.key, self.results.remember(step.key, record, vouchers))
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
        if lasts and self._sharing:
            self._sharing.offer(step, record, fresh=True)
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
        if self._sharing:
            self._sharing.start_over(self._loop)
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


def _is_unknown(action: Action) -> bool:
    return any(blob.size == _UNKNOWN for blob in action.inputs.values())


def _difference(old: Result, new: Result) -> str | None:
    names = [name for name in old.outputs | new.outputs if old.outputs.get(name) != new.outputs.get(name)]
    return ", ".join(names) or ("result" if msgpack.packb(old.value) != msgpack.packb(new.value) else None)
