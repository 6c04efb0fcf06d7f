"""In a large workspace, a build that found nothing to do leaves a receipt: the signature of every file and folder that
it looked at. While they all hold, so does its outcome, at the price of one `stat` each.
"""

from __future__ import annotations

import os
import time

import msgpack

from buildtc.artifacts.blobs import Blob, checksum
from buildtc.cache.store import RECEIPTS, Store
from buildtc.engine import compiler
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import has_settled, signatures

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.engine import Engine
    from buildtc.workspace.remotes import Remotes

MIN_RULES = 32  # With fewer, checking every key is as quick.
_MIN_PATHS_TO_FORK = 1000


def redeem(workspace: Workspace, store: Store, request: object) -> Any:
    """The outcome that the same request had, if nothing that led to it has changed."""
    now, key = time.time_ns(), _key(workspace, request)
    record = store.recall(RECEIPTS, key)
    if not record or record["setting"] != _setting(workspace, record["variables"]) or not _all_hold(record["halves"]):
        return None
    if record["young"]:
        from buildtc.cache.files import is_being_written, is_intact

        settled = all(has_settled(sign, now) and not is_being_written(path) for path, _, sign in record["young"])
        if not all(is_intact(store, path, Blob(*blob)) for path, blob, _ in record["young"]):
            return None
        if settled:
            store.note(RECEIPTS, key, record | {"young": []})
    return record["outcome"]


def issue(workspace: Workspace, engine: Engine, request: object, outcome: object) -> None:
    """Files that have not settled are listed as young, to be read again until they have."""
    from buildtc.cache.files import is_being_written, is_settled

    seen = workspace.seen
    if seen.settled and seen.complete:
        texts, sources = seen.texts.items(), engine.sources.items()
        unsettled = {path: Blob.of(text) for path, text in texts if path in seen.young or is_being_written(path)}
        unsettled |= {path: b for path, b in sources if path in seen.young or not is_settled(engine.store, path, b)}
        young = [[path, blob, seen.sources.get(path, [0])] for path, blob in unsettled.items()]
        witnesses, variables = list((seen.sources | seen.outputs).items()), sorted(seen.variables)
        halves = [dict(half) for half in (witnesses[::2], witnesses[1::2])]
        record = {
            "setting": _setting(workspace, variables),
            "variables": variables,
            "halves": [[os.fsencode("\0".join(half)), checksum(msgpack.packb(list(half.values())))] for half in halves],
            "young": young,
            "results": " ".join(engine.results.slots.get(key, key) for key in engine.steps),
            "outcome": outcome,
        }
        engine.store.note(RECEIPTS, _key(workspace, request), record)


def request(patterns: object, targets: object, remotes: Remotes | None) -> object:
    """A receipt serves only builds that trust what its build did."""
    return [patterns, targets, remotes and [remotes.origins(), remotes.keys]]


def _all_hold(halves: list[tuple[bytes, str]]) -> bool:
    """A second process takes half, if there are enough to pay for it."""

    def holds(paths: bytes, expected: str) -> bool:
        return checksum(msgpack.packb(signatures(paths.split(b"\0")))) == expected

    if halves[0][0].count(0) < _MIN_PATHS_TO_FORK or len(os.sched_getaffinity(0)) == 1:
        return all(holds(*half) for half in halves)
    if not (child := os.fork()):
        status = 1
        try:
            status = int(not holds(*halves[1]))
        finally:
            os._exit(status)
    return holds(*halves[0]) & (os.waitpid(child, 0)[1] == 0)


def _key(workspace: Workspace, request: object) -> str:
    return checksum(ascii([workspace.root, request]).encode())


def _setting(workspace: Workspace, variables: list[str]) -> str:
    """All else that a build depends on. What `host` means cannot change without a new boot."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
            boot = file.read()
    except OSError:
        boot = os.urandom(16)
    values = [os.environ.get(name) for name in variables]
    return checksum(ascii([boot, compiler.identity(), workspace.python, workspace.cache, values]).encode())
