"""The results in the local cache that one build may believe.

The cache is shared between workspaces. So a result that rests on another machine's word lists, under "from", each
origin and signer that it rests on. It is kept apart from this machine's own, and serves only builds that trust them.
"""

from __future__ import annotations

from collections.abc import Iterable

from buildtc.artifacts.blobs import sha256
from buildtc.cache.store import RESULTS, Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.actions import Action
    from buildtc.workspace.remotes import Remotes

    Voucher = tuple[str, str | None]  # An origin, and a signer.

FROM = "from"


class Results:
    def __init__(self, store: Store, remotes: Remotes | None) -> None:
        self._store, self._remotes = store, remotes
        self.origins = remotes.origins() if remotes else []  # Those that are believed.
        self.foreign: dict[str, set[Voucher]] = {}  # By digest, the outputs of such results that are in use.
        self.slots: dict[str, str] = {}  # Where each such result is kept, by its key.

    def recall(self, key: str) -> dict[str, Any] | None:
        record: dict[str, Any] | None = self._store.recall(RESULTS, key)
        for origin in self.origins:
            if record is None and (found := self._store.recall(RESULTS, _slot(key, origin))):
                record = found if self._remotes and all(self._remotes.trusts(*v) for v in found[FROM]) else None
        return record

    def remember(self, key: str, record: dict[str, Any], vouchers: Iterable[Voucher]) -> dict[str, Any]:
        """The record as it is kept."""
        if listed := sorted(vouchers, key=str):
            record = record | {FROM: listed}
        self._store.remember(RESULTS, _slot(key, listed[0][0]) if listed else key, record)
        return record

    def use(self, key: str, record: dict[str, Any]) -> None:
        for origin, signer in reversed(record.get(FROM, ())):
            self.slots[key] = _slot(key, origin)
            for digest, _, _ in record["outputs"].values():
                self.foreign.setdefault(digest, set()).add((origin, signer))

    def inherited(self, action: Action) -> set[Voucher]:
        """An input that is not in the key is taken on trust, and so then is all that is made from it."""
        unkeyed = (blob for name, blob in action.inputs.items() if name in action.stage.unkeyed_inputs)
        return {voucher for blob in unkeyed for voucher in self.foreign.get(blob.digest, ())}


def _slot(key: str, origin: str) -> str:
    return sha256(ascii([key, origin]).encode())
