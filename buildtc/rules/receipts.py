"""In a large workspace, a build that found nothing to do leaves a receipt: the signature of every file and folder that
it looked at. While they all hold, so does its outcome, at the price of one `stat` each.
"""

from __future__ import annotations

import os

import msgpack

from buildtc.artifacts.blobs import checksum
from buildtc.cache.store import RECEIPTS, Store
from buildtc.engine import compiler
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import signatures

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MIN_RULES = 32  # With fewer, checking every key is as quick.


def redeem(workspace: Workspace, store: Store, request: object) -> Any:
    """The outcome that the same request had, if nothing that led to it has changed."""
    record = store.recall(RECEIPTS, _key(workspace, request))
    if not record or record["setting"] != _setting(workspace, record["variables"]):
        return None
    found = signatures(record["paths"].split(b"\0"))
    return record["outcome"] if checksum(msgpack.packb(found)) == record["signatures"] else None


def issue(workspace: Workspace, store: Store, request: object, outcome: object, results: Iterable[str]) -> None:
    seen = workspace.seen
    if seen.settled and seen.complete:
        witnesses, variables = seen.sources | seen.outputs, sorted(seen.variables)
        record = {
            "setting": _setting(workspace, variables),
            "variables": variables,
            "paths": os.fsencode("\0".join(witnesses)),
            "signatures": checksum(msgpack.packb(list(witnesses.values()))),
            "results": " ".join(results),
            "outcome": outcome,
        }
        store.note(RECEIPTS, _key(workspace, request), record)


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
