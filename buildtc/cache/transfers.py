"""Moves entries and blobs between a remote cache and the store, many at once. Nothing gets in unchecked.

A batch is one more entry, which holds the seals of many actions that are asked for together, such as a model's
kernels. It makes their lookup one request. Each seal vouches for itself, so a batch needs no trust.
"""

from __future__ import annotations

import hashlib
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import msgpack
import xxhash

from buildtc.artifacts.blobs import BLOBS, Blob, sha256
from buildtc.cache import entries
from buildtc.cache.bucket import Bucket, Unavailable
from buildtc.cache.store import RESULTS, BadRead, Store
from buildtc.workspace.remotes import Remotes

if TYPE_CHECKING:
    from buildtc.cache.signing import Signer

_READERS, _WRITERS = 64, 16
_LARGE_BYTES, _LARGE_WRITERS = 8 << 20, 2  # obstore holds all of an upload in memory.


class Transfers:
    """Requests are method calls. Each answer goes to `tell` as a list, whose first item says what it is."""

    def __init__(self, tell: Callable[[list[Any]], None], store: Store, remotes: Remotes) -> None:
        assert remotes.cache
        self._tell, self._store, self._remotes, self._origin = tell, store, remotes, remotes.cache.origin
        self._readers, self._writers = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(_WRITERS)
        self._large = threading.Semaphore(_LARGE_WRITERS)
        self._seals: dict[str, bytes | None] = {}  # What the remote is known to hold, or to lack.
        self._uploads: dict[str, Future[None]] = {}
        self._bad_blobs: set[str] = set()
        self._signer: Signer | None = None
        if remotes.signs:
            from buildtc.cache import signing

            self._signer = signing.Signer.from_environment()
        try:
            self._bucket = Bucket(remotes.cache)
        except Unavailable as error:
            tell(["down", str(error)])
            threading.Event().wait()  # Until it is ended: there is nothing that it could answer.

    def look_up(self, keys: list[str], batch: str | None, with_blobs: bool) -> None:
        """Answers ["entry", key, record or None, signer] for each key."""

        def start() -> None:
            seals = self._batch(batch) if batch else {}
            for key in keys:
                if key in seals and not with_blobs and (found := self._trusted(key, seals[key])):
                    self._tell(["entry", key, *found])
                else:
                    self._read(self._look_up, key, with_blobs)

        self._read(start)

    def download(self, fields: Sequence[Any]) -> None:
        """Answers ["blob", digest, whether the store now holds it]."""
        self._read(lambda: self._tell(["blob", fields[0], self._download(Blob(*fields))]))

    def download_unsized(self, digest: str, limit: int) -> None:
        """As `download`, for a small blob of which only the digest is known."""

        def download() -> None:
            try:
                content = b"".join(self._chunks(f"{BLOBS}/{digest}", limit))
                if sha256(content) != digest:
                    raise ValueError("not the blob")
                self._store.put(content)
                self._tell(["blob", digest, True])
            except (FileNotFoundError, ValueError) as error:
                self._reject(digest, error)
                self._tell(["blob", digest, False])

        self._read(download)

    def upload(self, key: str, record: dict[str, Any], fresh: bool) -> None:
        """Answers ["sent", key]. A `fresh` result's blobs replace the remote's, whose damage may be why it was made."""
        self._uploads[key] = self._write(key, self._upload, key, record, fresh)

    def upload_batch(self, batch: str, keys: list[str]) -> None:
        self._write(batch, self._upload_batch, batch, keys)

    def _read(self, function: Callable[..., None], *args: Any) -> None:
        self._readers.submit(self._attempt, "down", function, *args)

    def _write(self, key: str, function: Callable[..., None], *args: Any) -> Future[None]:
        def write() -> None:
            function(*args)
            self._tell(["sent", key])

        return self._writers.submit(self._attempt, "unwritable", write)

    def _attempt(self, failure: str, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Unavailable as error:
            self._tell([failure, str(error)])
        except OSError as error:
            self._tell([failure, f"the local cache cannot take its files: {error.strerror}"])
        except BaseException as error:
            self._tell([failure, f"a transfer ended with {type(error).__name__}"])

    def _chunks(self, path: str, limit: int) -> Iterator[bytes]:
        for chunk in self._bucket.read(path, limit):
            self._tell(["bytes", len(chunk)])
            yield chunk

    def _payload(self, key: str) -> bytes | None:
        try:
            return entries.unwrap(b"".join(self._chunks(f"{RESULTS}/{key}", entries.MAX_BYTES)))
        except FileNotFoundError:
            return None
        except ValueError:
            self._tell(["bad", "it sent a damaged entry"])
            return None

    def _seal(self, key: str) -> bytes | None:
        if key not in self._seals:
            sealed = self._payload(key)
            self._seals[key] = sealed if sealed is None or self._trusted(key, sealed) else b""  # Junk is not kept.
        return self._seals[key]

    def _batch(self, key: str) -> dict[str, bytes]:
        try:
            return dict(msgpack.unpackb(self._payload(key) or b""))
        except (ValueError, TypeError, msgpack.UnpackException):
            return {}

    def _trusted(self, key: str, sealed: bytes | None) -> tuple[dict[str, Any], str | None] | None:
        try:
            found = entries.unseal(key, sealed or b"")
        except ValueError:
            return None
        return found if self._remotes.trusts(self._origin, found[1]) else None

    def _look_up(self, key: str, with_blobs: bool) -> None:
        found = self._trusted(key, sealed := self._seal(key))
        if sealed is not None and not found:
            unsigned = "it sent an entry that no trusted key has signed"
            self._tell(["bad", unsigned if self._remotes.keys else "it sent a damaged entry"])
        if found and with_blobs and not all(self._download(Blob(*blob)) for blob in found[0]["outputs"].values()):
            found = None
        self._tell(["entry", key, *(found or (None, None))])

    def _download(self, blob: Blob) -> bool:
        def checked() -> Iterator[bytes]:
            slow, fast, size = hashlib.sha256(), xxhash.xxh3_128(), 0
            for chunk in self._chunks(f"{BLOBS}/{blob.digest}", blob.size) if blob.size else ():
                slow.update(chunk)
                fast.update(chunk)
                size += len(chunk)
                yield chunk
            if (slow.hexdigest(), size, fast.hexdigest()) != blob:
                raise ValueError("not the blob")

        if blob.digest in self._bad_blobs:
            return False
        if blob.size > shutil.disk_usage(self._store.folder).free:
            self._tell(["bad", "it named a blob that this disk has no room for"])
            return False
        try:
            self._store.put_known(blob, checked())
        except (FileNotFoundError, ValueError) as error:
            self._reject(blob.digest, error)
            return False
        return True

    def _reject(self, digest: str, error: Exception) -> None:
        self._bad_blobs.add(digest)
        cause = "does not match its digest" if isinstance(error, ValueError) else "is missing"
        self._tell(["bad", f"its blob {digest} {cause}"])

    def _upload(self, key: str, record: dict[str, Any], fresh: bool) -> None:
        """Blobs first, and the entry last. An unsigned entry never replaces an equal one, which may be signed."""
        outputs = {name: Blob(*fields) for name, fields in record["outputs"].items()}
        there = self._trusted(key, self._seal(key))
        for blob in outputs.values():
            path = f"{BLOBS}/{blob.digest}"
            if fresh or blob.digest in self._bad_blobs or self._bucket.size(path) != blob.size:
                try:
                    content = self._store.read(blob)
                except BadRead:
                    return  # The local cache has lost it, so there is nothing to share.
                with self._large if blob.size > _LARGE_BYTES else threading.Lock():
                    self._bucket.write(path, content, "application/octet-stream")
        same = there and msgpack.packb(there[0]) == msgpack.packb(entries.checked(record))
        if not there or not same or (self._signer and there[1] != self._signer.public):
            sealed = entries.seal(key, record, self._signer)
            self._bucket.write(f"{RESULTS}/{key}", entries.wrap(sealed, outputs), "application/json")
            self._seals[key] = sealed

    def _upload_batch(self, batch: str, keys: list[str]) -> None:
        for key in keys:
            if key in self._uploads:
                self._uploads[key].result()  # They were queued first, so none waits for this thread.
        before = self._batch(batch)
        kept = {key: before[key] for key in keys if key not in self._seals and self._trusted(key, before.get(key))}
        asked = [key for key in keys if key not in kept]
        seals = kept | {key: s for key, s in zip(asked, self._readers.map(self._seal, asked), strict=True) if s}
        if seals != before:
            self._bucket.write(f"{RESULTS}/{batch}", entries.wrap(msgpack.packb(seals), {}), "application/json")
