"""Runs the actions whose keys the cache has not seen, and no others.

Keys hold the digests of inputs, so a stage whose output comes out unchanged stops the rebuild there. A hit
is believed without reading its blobs. If one later proves bad, the build starts again and checks every hit.
A hit in a remote cache is believed in the same way, and a blob is downloaded only once something needs it.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterable, Sequence

import msgpack

from buildtc.artifacts.blobs import Blob, sha256
from buildtc.cache import files, leases
from buildtc.cache.store import BadRead, Store
from buildtc.engine.actions import LOCAL, Action, Result
from buildtc.engine.results import FROM, Results
from buildtc.engine.tasks import Future, Loop
from buildtc.errors import BuildtcError, DiskFull

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.executor import Executor, Finished
    from buildtc.engine.remote_cache import RemoteCache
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
    What goes wrong with `remotes`, and does not stop the build, collects in `warnings`.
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
    ) -> None:
        self.store, self._jobs, self._progress = store, jobs, progress
        self._local, self._borrowed = executor, executor is not None
        self._executor: Executor | None = None  # The local one, or a cluster in front of it.
        self.remotes, self.results = remotes, Results(store, remotes)
        self._remote: RemoteCache | None = None
        self._reads_remote = bool(remotes and remotes.cache)
        self._downloads: dict[str, Future] = {}  # Those under way, by digest.
        self._lookups: set[str] = set()  # Likewise, by key.
        self._asked_through = 0  # In the log.
        self._offered: set[str] = set()
        self.warnings: list[str] = []
        self.keep_going, self.verify, self.dry_run = keep_going, verify, dry_run
        self.started_ns = time.time_ns()
        self.steps: dict[str, Step] = {}
        self._lease: int | None = None
        self._start_over(check_hits=False)

    def build(self, goal: Callable[[], Routine]) -> Any:
        """The value of the coroutine that `goal` makes."""
        trouble = None
        try:
            for _ in range(_ATTEMPTS):
                try:
                    value = self._loop.run(goal(), self._wait)
                    self._finish_uploads()
                    if trouble and self._remote and not self.errors:
                        self._remote.trouble = self._remote.trouble or trouble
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
                    if not self._has_believed_remote():
                        raise
                    assert self.remotes and self.remotes.cache
                    self.results.origins.remove(self.remotes.cache.origin)
                    self._reads_remote, trouble = False, "it sent an entry that cannot be used"
                    failure = BuildtcError(f"the remote cache: {trouble}. Build with --remote-cache ''.")
                    self._remote_cache()
                if self._executor:
                    self._executor.cancel()
                self._start_over(check_hits=True)
            raise failure
        finally:
            self._close()

    def _close(self) -> None:
        if self._remote:
            self._remote.close()
            if self._remote.trouble and self.remotes:
                self.warnings.append(
                    f"the remote cache {self.remotes.origins()[0]}: {self._remote.trouble}. The build went on locally."
                )
        if self._executor and self._executor is not self._local:
            self._executor.close()
        if self._local and not self._borrowed:
            self._local.close()
            self._local = None
        self._executor = self._remote = None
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
        if not record and self._reads_remote and action.reach != LOCAL and not _is_unknown(action):
            self._unasked.add(key)
        else:
            self._decide(step, record)
        return future

    async def bring(self, blobs: Iterable[Blob]) -> None:
        """Downloads those of the blobs that only a remote cache has so far."""
        for download in [self._download(blob) for blob in self._absent(blobs)]:
            await download

    def _decide(self, step: Step, record: dict[str, Any] | None) -> None:
        if record and not self.verify:
            self.results.use(step.key, record)
            scheduler = self.remotes and self.remotes.scheduler
            if all(origin == scheduler for origin, _ in record.get(FROM, ())):
                self._offer(step, record, fresh=False)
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

            self._local = Workers(self.store, self._jobs)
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

    def _remote_cache(self) -> RemoteCache:
        if self._remote is None:
            from buildtc.engine.remote_cache import RemoteCache

            assert self.remotes
            self._take_lease()
            self._remote = RemoteCache(self.store, self.remotes)
        return self._remote

    def _has_believed_remote(self) -> bool:
        return self._reads_remote and bool(self.results.slots)

    def _absent(self, blobs: Iterable[Blob]) -> list[Blob]:
        foreign = (blob for blob in blobs if blob.digest in self.results.foreign and blob not in self._origins)
        return [blob for blob in foreign if not os.path.exists(self.store.path(blob))] if self._reads_remote else []

    def _download(self, blob: Blob) -> Future:
        if blob.digest not in self._downloads:
            self._downloads[blob.digest] = Future()
            self._remote_cache().download(blob)
        return self._downloads[blob.digest]

    def _offer(self, step: Step, record: dict[str, Any], fresh: bool) -> None:
        action = step.action
        if self.remotes and self.remotes.upload and action.reach != LOCAL and action.stage.shares(record["value"]):
            if self.remotes.signs and self._rests_on_another_signer(action):
                return
            if fresh or step.key not in self._offered:
                self._remote_cache().upload(step.key, record, fresh)
            self._offered.add(step.key)

    def _rests_on_another_signer(self, action: Action) -> bool:
        """A signature must not vouch for inputs that its key does not cover, and that someone else supplied."""
        from buildtc.cache.signing import Signer

        assert self.remotes
        signers = {signer for origin, signer in self.results.inherited(action) if origin != self.remotes.scheduler}
        return bool(signers) and signers != {Signer.from_environment().public}

    def _finish_uploads(self) -> None:
        if self._remote and self.remotes and self.remotes.upload:
            for batch in _batches(self.log):
                self._remote.upload_batch(batch)
            self._remote.finish_uploads()

    def _ask_remote(self) -> None:
        """All at once, now that every coroutine has submitted what it can."""
        for batch in _batches(self.log[self._asked_through :]) if self._unasked else ():
            if keys := sorted(batch & self._unasked):
                self._remote_cache().look_up(keys, batch, with_blobs=self._check_hits and not self.verify)
                self._unasked -= batch
                self._lookups.update(keys)
        self._asked_through = len(self.log)

    def _hear(self, kind: str, subject: str, answer: Any, signer: str | None = None) -> None:
        if kind == "blob" and subject in self._downloads:
            if not answer:
                raise BadRead(f"the remote cache did not give the blob {subject}")
            self._loop.resolve(self._downloads.pop(subject), None)
        elif kind == "entry" and subject in self._lookups:
            assert self.remotes
            self._lookups.remove(subject)
            answer = answer if answer and self.steps[subject].action.stage.shares(answer["value"]) else None
            record = answer and self.results.remember(subject, answer, [(self.remotes.origins()[0], signer)])
            self._decide(self.steps[subject], record)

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
        self._ask_remote()
        remote, executor = self._remote, self._executor if self._unfinished else None
        for finished in executor.wait(remote.connections if remote else ()) if executor else ():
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
        for answer in remote.answers(block=not executor) if remote else ():
            self._hear(*answer)
        known, titles = len(self._futures), executor.titles() if executor else ["asking the remote cache"]
        self._progress(known - self._unfinished - len(self._lookups), known, titles)

    def _is_doubtful(self, step: Step, error: Exception) -> bool:
        return step.action.stage.reach != LOCAL and self._has_believed_remote() and not isinstance(error, DiskFull)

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
        if lasts:
            self._offer(step, record, fresh=True)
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
        self._unasked: set[str] = set()
        self._asked_through = 0
        self._downloads, self._lookups = {}, set()
        if self._remote:
            self._remote.forget()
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


def _batches(log: Iterable[tuple[Action, Step]]) -> list[set[str]]:
    """The keys of each owner's actions of one stage and target. Every build asks for those together."""
    batches: dict[object, set[str]] = {}
    for action, step in log:
        if action.reach != LOCAL:
            batches.setdefault((action.stage, action.about["owner"], action.about.get("target")), set()).add(step.key)
    return list(batches.values())


def _difference(old: Result, new: Result) -> str | None:
    names = [name for name in old.outputs | new.outputs if old.outputs.get(name) != new.outputs.get(name)]
    return ", ".join(names) or ("result" if msgpack.packb(old.value) != msgpack.packb(new.value) else None)
