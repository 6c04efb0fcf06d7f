"""A remote cache as one build sees it. Every question gets an answer in bounded time, if only "no".

Waiting uses up patience, and answers and bytes restore it, up to the timeout. So a remote that is silent, trickles,
or is slow to every answer is given up, and a large download that makes progress is not.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any

from buildtc.artifacts.blobs import Blob, sha256
from buildtc.cache.store import Store
from buildtc.engine.sidecar import Sidecar, Tell
from buildtc.workspace.remotes import Remotes

_TICK_SECONDS = 0.05
_SLOWEST_BYTES_A_SECOND = 1 << 18
_SECONDS_AN_ANSWER = 0.02
_START_SECONDS = 2.0  # For our own process to import its libraries.
_MIN_BATCH = 4


class RemoteCache:
    """`trouble` is the first thing that went wrong, as a clause."""

    def __init__(self, store: Store, remotes: Remotes) -> None:
        def make(tell: Tell) -> object:
            from buildtc.cache.transfers import Transfers

            return Transfers(tell, store, remotes)

        self._sidecar = Sidecar(make)
        self._timeout, self._patience = remotes.timeout, remotes.timeout + _START_SECONDS
        self._checked_at = time.monotonic()
        self._asked: set[tuple[str, str]] = set()
        self._unsent: dict[str, int] = {}  # Bytes, by key.
        self._is_up, self._is_writable = True, True
        self.trouble: str | None = None

    @property
    def connections(self) -> list[Connection]:
        return [self._sidecar.connection] if self._is_up else []

    @property
    def is_awaited(self) -> bool:
        return bool(self._asked)

    def look_up(self, keys: list[str], together: Collection[str], with_blobs: bool) -> None:
        """`together` has all the keys of the batch that these are of, wanted or not."""
        self._ask("entry", keys)
        self._sidecar.call("look_up", keys, _batch_key(together) if len(keys) > 1 else None, with_blobs)

    def download(self, blob: Blob) -> None:
        self._ask("blob", [blob.digest])
        self._sidecar.call("download", blob)

    def download_unsized(self, digest: str, limit: int) -> None:
        self._ask("blob", [digest])
        self._sidecar.call("download_unsized", digest, limit)

    def upload(self, key: str, record: dict[str, Any], fresh: bool) -> None:
        if self._is_up and self._is_writable:
            self._unsent[key] = sum(size for _, size, _ in record["outputs"].values())
            self._sidecar.call("upload", key, record, fresh)

    def upload_batch(self, keys: Collection[str]) -> None:
        if self._is_up and self._is_writable and (batch := _batch_key(keys)):
            self._unsent[batch] = 0
            self._sidecar.call("upload_batch", batch, sorted(keys))

    def answers(self, block: bool) -> list[list[Any]]:
        """Those that have come: ["entry", key, record or None, signer] and ["blob", digest, whether it is here]."""
        if block and self._is_up:
            wait(self.connections, _TICK_SECONDS)
        waited, self._checked_at = time.monotonic() - self._checked_at, time.monotonic()
        self._patience -= waited if self._asked else 0
        answers = []
        for kind, subject, *rest in self._sidecar.messages():
            if (kind, subject) in self._asked:
                self._asked.remove((kind, subject))
                answers.append([kind, subject, *rest])
                self._restore(_SECONDS_AN_ANSWER)
            elif kind == "bytes":
                self._restore(subject / _SLOWEST_BYTES_A_SECOND)
            elif kind == "sent":
                self._unsent.pop(subject, None)
            elif kind in ("bad", "unwritable", "down"):
                self.trouble = self.trouble or (f"an upload failed: {subject}" if kind == "unwritable" else subject)
                self._is_writable &= kind == "bad"
                if kind == "down":
                    self.close()
        if self._asked and self._patience < 0:
            self._give_up()
        if not self._is_up:
            answers += [[kind, subject, None, None] for kind, subject in self._asked]
            self._asked.clear()
        return answers

    def forget(self) -> None:
        """Waits out the questions that are open, so that their answers are not taken for those of later ones."""
        while self._asked:
            self.answers(block=True)

    def finish_uploads(self) -> None:
        """An upload shows no progress, so each is allowed the time that the smallest one left could take."""
        self._asked.clear()
        since = time.monotonic()
        self._patience = self._timeout + _START_SECONDS
        while self._unsent and self._is_up and self._is_writable:
            before = dict(self._unsent)
            self.answers(block=True)
            self._patience -= time.monotonic() - since
            since = time.monotonic()
            for key in before.keys() - self._unsent.keys():
                self._restore(_SECONDS_AN_ANSWER + before[key] / _SLOWEST_BYTES_A_SECOND)
            smallest = min(filter(None, self._unsent.values()), default=0)
            if self._unsent and self._patience + smallest / _SLOWEST_BYTES_A_SECOND < 0:
                self._give_up()

    def close(self) -> None:
        self._is_up = False
        self._sidecar.close()

    def _ask(self, kind: str, subjects: Iterable[str]) -> None:
        if not self._asked:
            self._restore(time.monotonic() - self._checked_at)
            self._checked_at = time.monotonic()
        self._asked.update((kind, subject) for subject in subjects)

    def _restore(self, seconds: float) -> None:
        self._patience = max(self._patience, min(self._timeout, self._patience + seconds))

    def _give_up(self) -> None:
        self.trouble = self.trouble or f"it is too slow for a timeout of {self._timeout:g} s"
        self.close()


def _batch_key(keys: Collection[str]) -> str | None:
    return sha256(" ".join(["buildtc batch", *sorted(keys)]).encode()) if len(keys) >= _MIN_BATCH else None
