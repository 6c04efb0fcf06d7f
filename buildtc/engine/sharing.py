"""What one build asks of a remote cache and offers to it, and when. `remote_cache` carries the messages.

A hit there is believed without its blobs, and a blob is downloaded only once something needs it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from buildtc.artifacts.blobs import Blob
from buildtc.cache.store import BadRead, Store
from buildtc.engine.actions import LOCAL, Action, Step
from buildtc.engine.results import FROM, Results
from buildtc.engine.tasks import Future, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from typing import Any

    from buildtc.engine.remote_cache import RemoteCache
    from buildtc.workspace.remotes import Remotes

    Log = Sequence[tuple[Action, Step]]

UNUSABLE = "it sent an entry that cannot be used"


class Sharing:
    """`remotes` must have a cache, which is not contacted until there is something to say. `before_contact` is called
    first. Each attempt at the build begins with `start_over`."""

    def __init__(self, store: Store, remotes: Remotes, results: Results, before_contact: Callable[[], None]) -> None:
        assert remotes.cache
        self._store, self._remotes, self._results, self._before_contact = store, remotes, results, before_contact
        self._origin = remotes.cache.origin
        self._remote: RemoteCache | None = None
        self._offered: set[str] = set()
        self.is_read = True

    def start_over(self, loop: Loop) -> None:
        if self._remote:
            self._remote.forget()
        self._loop = loop
        self._unasked: dict[str, Step] = {}
        self._asked_through = 0  # In the log.
        self.lookups: dict[str, Step] = {}  # Those under way, by key.
        self._downloads: dict[str, Future] = {}  # Likewise, by digest.

    @property
    def has_been_believed(self) -> bool:
        return self.is_read and bool(self._results.slots)

    def stop_reading(self) -> None:
        """For the rest of the build, nothing that rests on the remote's word is used."""
        self._results.origins.remove(self._origin)
        self.is_read = False

    def will_ask(self, step: Step) -> bool:
        """If so, `answers` gives the step back some time after the next `ask`."""
        if self.is_read and step.action.reach != LOCAL:
            self._unasked[step.key] = step
        return step.key in self._unasked

    def ask(self, log: Log, with_blobs: bool) -> None:
        """All at once, now that every coroutine has submitted what it can."""
        for batch in _batches(log[self._asked_through :]) if self._unasked else ():
            if keys := sorted(batch & self._unasked.keys()):
                self._contact().look_up(keys, batch, with_blobs)
                self.lookups |= {key: self._unasked.pop(key) for key in keys}
        self._asked_through = len(log)

    def lacks(self, blob: Blob) -> bool:
        """Whether only the remote has it so far."""
        return self.is_read and blob.digest in self._results.foreign and not os.path.exists(self._store.path(blob))

    def download(self, blob: Blob) -> Future:
        if blob.digest not in self._downloads:
            self._downloads[blob.digest] = Future()
            self._contact().download(blob)
        return self._downloads[blob.digest]

    @property
    def connections(self) -> list[Connection]:
        return self._remote.connections if self._remote else []

    def answers(self, block: bool) -> Iterator[tuple[Step, dict[str, Any] | None]]:
        """Each step that has been looked up, with its record if there is one. Downloads resolve on the way."""
        for kind, subject, answer, *rest in self._remote.answers(block) if self._remote else ():
            if kind == "blob" and subject in self._downloads:
                if not answer:
                    raise BadRead(f"the remote cache did not give the blob {subject}")
                self._loop.resolve(self._downloads.pop(subject), None)
            elif kind == "entry" and (step := self.lookups.pop(subject, None)):
                usable = answer and step.action.stage.shares(answer["value"])
                yield step, self._results.remember(subject, answer, [(self._origin, rest[0])]) if usable else None

    def offer(self, step: Step, record: dict[str, Any], fresh: bool) -> None:
        """Uploads what may be shared. A record that is not `fresh` came from the local cache."""
        action, remotes = step.action, self._remotes
        if not remotes.upload or action.reach == LOCAL or not action.stage.shares(record["value"]):
            return
        if not fresh and (step.key in self._offered or self._signers(record.get(FROM, ()))):
            return
        # A signature must not vouch for inputs that its key does not cover, and that someone else supplied.
        if remotes.signs and any(signer != self._own_key for signer in self._signers(self._results.inherited(action))):
            return
        self._contact().upload(step.key, record, fresh)
        self._offered.add(step.key)

    def finish_uploads(self, log: Log) -> None:
        if self._remote and self._remotes.upload:
            for batch in _batches(log):
                self._remote.upload_batch(batch)
            self._remote.finish_uploads()

    def close(self, succeeded: bool) -> list[str]:
        """The warnings. If the build fails without the remote too, then the remote was not to blame."""
        trouble = UNUSABLE if succeeded and not self.is_read else None
        if self._remote:
            self._remote.close()
            trouble, self._remote = self._remote.trouble or trouble, None
        return [f"the remote cache {self._origin}: {trouble}. The build went on locally."] if trouble else []

    def _signers(self, vouchers: Iterable[tuple[str, str | None]]) -> list[str | None]:
        """Of those vouchers that are not the build's own cluster. None stands for an unsigned one."""
        return [signer for origin, signer in vouchers if origin != self._remotes.scheduler]

    @cached_property
    def _own_key(self) -> str:
        from buildtc.cache.signing import Signer

        return Signer.from_environment().public

    def _contact(self) -> RemoteCache:
        if self._remote is None:
            from buildtc.engine.remote_cache import RemoteCache

            self._before_contact()
            self._remote = RemoteCache(self._store, self._remotes)
        return self._remote


def _batches(log: Log) -> list[set[str]]:
    """The keys of each owner's actions of one stage and target. Every build asks for those together."""
    batches: dict[object, set[str]] = {}
    for action, step in log:
        if action.reach != LOCAL:
            batches.setdefault((action.stage, action.about["owner"], action.about.get("target")), set()).add(step.key)
    return list(batches.values())
