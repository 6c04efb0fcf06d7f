"""Tells when what a build saw is no longer so. Events only say when to look: the answer always comes from the disk,
so a lost event delays a build and never loses one, and a file that no build asked about starts none.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from buildtc.artifacts.blobs import Blob
from buildtc.cache import files
from buildtc.cache.store import BadRead, Store
from buildtc.cli.outcome import Outcome
from buildtc.rules import tree
from buildtc.workspace.labels import OUT
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import Seen, Signature, signatures

_POLL_SECONDS, _RECHECK_SECONDS = 0.15, 1.0  # Without events, and with them.
_QUIET_SECONDS = 0.015  # With no change for this long, a build starts.
_WRITER_SECONDS = 3.0  # Or for this long, if a changed file is still open for writing.
_PATIENCE_SECONDS = 20.0  # Or after this long, whatever is still changing.
_MAX_FOLDERS = 64  # Each watch is a thread. With more, one watch takes the whole workspace.
_EVENTS: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileModifiedEvent, events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent, events.FileClosedEvent),
]


def is_outdated(workspace: Workspace) -> bool:
    """Whether any question that has been asked of this workspace now has another answer."""
    return _look_again(workspace).answers != workspace.seen.answers


def _look_again(workspace: Workspace) -> Seen:
    fresh = workspace.afresh()
    for question in workspace.seen.answers:
        tree.ask_again(fresh, question)
    return fresh.seen


class Follower(events.FileSystemEventHandler):
    def __init__(self, workspace: Workspace, poll: bool) -> None:
        self._root, self._own = workspace.root, (workspace.path(OUT) + "/", workspace.cache + "/")
        self._wake = threading.Event()
        self._watches: dict[tuple[str, int, bool], ObservedWatch] = {}  # By folder, inode and whether recursive.
        self._gone: set[str] = set()
        self._observer = None if poll else Observer()
        self._interval = _POLL_SECONDS if poll else _RECHECK_SECONDS
        if self._observer:
            self._observer.start()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        path = os.fsdecode(event.dest_path or event.src_path)
        if event.is_directory and event.event_type != events.EVENT_TYPE_CREATED:
            self._gone.add(os.fsdecode(event.src_path))  # A new folder may get the same inode.
        if not path.startswith(self._own):
            self._wake.set()

    def wait(self, workspace: Workspace, store: Store | None, outcome: Outcome, idle: Callable[[], None]) -> None:
        """Returns once the workspace is not as the build saw it, or lacks an output. `idle` is called now and then."""
        sources = outcome.sources
        outputs = [
            workspace.path(f["path"]) for output in outcome.outputs.values() for f in output.get("files", [output])
        ]
        trusted: dict[str, Signature] = {}
        while all(map(os.path.exists, outputs)):
            self._wake.clear()
            if not trusted or self._gone or signatures(list(trusted)) != list(trusted.values()):
                seen = _look_again(workspace)
                if seen.answers != workspace.seen.answers or (store and _rewritten(store, sources)):
                    return
                settled = seen.settled and not seen.young
                if settled and store:
                    settled = all(files.is_settled(store, path, blob) for path, blob in sources.items())
                trusted = seen.sources if settled else {}
                if self._follow(seen):
                    continue  # It may have changed before the new watches began.
            idle()
            self._wake.wait(self._interval)

    def wait_for_quiet(self, workspace: Workspace, meanwhile: Callable[[], None]) -> tuple[float, bool]:
        """Returns once the changes pause: when the last was noticed, and whether there was more than one."""
        began = changed = time.monotonic()
        state, again = _state(workspace), False
        meanwhile()
        pause = began + _QUIET_SECONDS - time.monotonic()
        while time.monotonic() < began + _PATIENCE_SECONDS:
            time.sleep(max(0, pause))
            pause = _QUIET_SECONDS
            previous, state = state, _state(workspace)
            touched = [path for path, signature in state[1].items() if workspace.seen.sources.get(path) != signature]
            if state != previous:
                changed, again = time.monotonic(), True
            elif time.monotonic() > changed + _WRITER_SECONDS or not any(map(files.is_being_written, touched)):
                break
        return changed, again and changed > began + 3 * _QUIET_SECONDS

    def _follow(self, seen: Seen) -> bool:
        """Watches the folders of all that was seen, and no others. Returns whether any is new."""
        if not self._observer:
            return False
        places = {*seen.sources, *(os.path.realpath(path) for path in seen.sources if os.path.islink(path))}
        folders = {os.path.realpath(f) for f in {p if os.path.isdir(p) else os.path.dirname(p) for p in places}}
        whole = len(folders) > _MAX_FOLDERS
        if whole:
            folders = {self._root, *(folder for folder in folders if not folder.startswith(f"{self._root}/"))}
        wanted = set()
        for folder in folders:
            with suppress(OSError):
                wanted.add((folder, os.stat(folder).st_ino, whole and folder == self._root))
        gone, self._gone = self._gone, set()
        for key in [key for key in self._watches if key not in wanted or key[0] in gone]:
            with suppress(KeyError, OSError):
                self._observer.unschedule(self._watches.pop(key))
        new = wanted - set(self._watches)
        for key in new:
            try:
                self._watches[key] = self._observer.schedule(self, key[0], recursive=key[2], event_filter=_EVENTS)
            except FileNotFoundError:
                continue
            except OSError:  # The system has no more watches to give.
                self._observer, self._interval = None, _POLL_SECONDS
                break
        return bool(new)


def _state(workspace: Workspace) -> tuple[object, dict[str, Signature]]:
    seen = _look_again(workspace)
    return seen.answers, {path: signature for path, signature in seen.sources.items() if os.path.isfile(path)}


def _rewritten(store: Store, sources: Mapping[str, Blob]) -> bool:
    """A write within the same tick of the clock, or through a mapping, leaves the signature as it was."""
    try:
        return any(files.identify(store, path, blob) != blob for path, blob in sources.items())
    except (OSError, BadRead):
        return True
