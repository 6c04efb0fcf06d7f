"""`buildtc cache stats|verify|gc`, which also work outside a workspace, and `buildtc clean`."""

from __future__ import annotations

import json
import os
from argparse import Namespace

from buildtc.cache import obstacles, upkeep
from buildtc.cache.store import KINDS, Store
from buildtc.rules import outputs
from buildtc.workspace.root import Workspace, cache_cap, default_cache, find_root
from buildtc.workspace.sizes import parse_size, spell_size

_Answer = tuple[dict[str, object], list[str]]  # For programs, and for people.


def clean_command(args: Namespace) -> None:
    outputs.clean(Workspace(read_settings=False))


def cache_command(args: Namespace) -> int:
    workspace = Workspace() if find_root(os.getcwd()) else None
    folder = workspace.cache if workspace else default_cache()
    setting = workspace.max_size if workspace else None
    cap = cache_cap(setting) if args.max_size is None else parse_size(args.max_size, "--max-size")
    record, lines = {"stats": _stats, "verify": _verify, "gc": _gc}[args.action](folder, cap)
    print(json.dumps({"path": folder, **record}) if args.json else "\n".join(lines))
    return 1 if record.get("damaged") else 0


def _stats(folder: str, cap: int) -> _Answer:
    kinds: dict[str, dict[str, int]] = {}
    for entry in upkeep.entries(folder):
        totals = kinds.setdefault(entry.kind, {"files": 0, "bytes": 0})
        totals["files"] += 1
        totals["bytes"] += entry.size
    files, size = (sum(totals[field] for totals in kinds.values()) for field in ("files", "bytes"))
    lines = [f"{folder}: {spell_size(size)} of at most {spell_size(cap)}, in {files} files"]
    lines += [f"  {kind:12}{t['files']:8} files {spell_size(t['bytes']):>12}" for kind, t in sorted(kinds.items())]
    return {"bytes": size, "max_bytes": cap, "files": files, "kinds": kinds}, lines


def _verify(folder: str, cap: int) -> _Answer:
    blocked, lines = [], []
    for path in obstacles.find(folder, KINDS, thorough=True) if os.access(folder, os.W_OK) else ():
        blocked.append(path)
        fix = "That is mended" if obstacles.clear(path) else "Remove it, or make it a folder that you can write"
        lines.append(f"{path} kept the cache from being written. {fix}.")
    entries = list(upkeep.entries(folder))
    damaged = list(filter(upkeep.is_damaged, entries))
    for entry in damaged:
        try:
            upkeep.remove(entry)
            lines.append(f"{entry.path} was damaged, and has been removed. A build will make it again if need be.")
        except OSError as error:
            lines.append(f"{entry.path} is damaged, and cannot be removed: {error.strerror}. Builds will not use it.")
    lines.append(f"Checked {len(entries)} files: {len(blocked) + len(damaged) or 'none'} damaged.")
    return {"files": len(entries), "damaged": [*blocked, *(entry.path for entry in damaged)]}, lines


def _gc(folder: str, cap: int) -> _Answer:
    freed, kept = upkeep.trim(Store(folder), cap)
    line = f"Freed {spell_size(freed)}. The cache holds {spell_size(kept)} of at most {spell_size(cap)}."
    return {"freed_bytes": freed, "bytes": kept, "max_bytes": cap}, [line]
