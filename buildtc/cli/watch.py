"""`buildtc watch`: the ordinary build, again whenever what it saw has changed, on workers that stay warm.

A build starts almost at once, but shows nothing until its inputs have held still for a moment. If they change
before it publishes, it is dropped. So one save is quick, a burst gives one build, and a save ends a hung action.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from argparse import Namespace
from contextlib import ExitStack, suppress

from buildtc.cache.store import Store
from buildtc.cli.changes import Follower, is_outdated
from buildtc.cli.follow_up import FollowUp
from buildtc.cli.outcome import Outcome
from buildtc.cli.reports import write_reports
from buildtc.cli.session import Session, job_count
from buildtc.cli.stores import OpenStore, tidy
from buildtc.engine import compiler
from buildtc.engine.workers import Workers
from buildtc.errors import BuildtcError
from buildtc.rules import tree
from buildtc.rules.build import MODEL_STAGES
from buildtc.workspace.labels import parse_pattern
from buildtc.workspace.root import SETTINGS_FILE, Workspace, cache_cap

_HOLD_SECONDS = 0.08  # After one change.
_LONG_HOLD_SECONDS = 0.3  # Within a burst, and before an error, which a half-done checkout may be the cause of.
_CHECK_SECONDS = 0.25  # Between looks at the inputs of a running build,
_CHECK_SHARE = 0.1  # which take at most this share of its time.
_MAX_DROPS = 100  # In a row, for an input that never holds still.
_WARM_WORKERS = 4


class _Superseded(Exception):
    """The inputs changed again before the build had anything to show."""


def watch_command(args: Namespace) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, lambda *_: signal.raise_signal(signal.SIGTERM))  # Workers inherit this.
    compiler.identity()
    with ExitStack() as cleanup:
        _Watch(args, cleanup).run()
    print("buildtc or one of its tools has changed. Starting again.", file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


class _Watch:
    def __init__(self, args: Namespace, cleanup: ExitStack) -> None:
        self._args, self._workspace = args, Workspace(read_settings=False)
        self._patterns = [parse_pattern(label, self._workspace.current_package) for label in args.labels]
        self._per_cache = cleanup.enter_context(ExitStack())
        self._open: tuple[str, Store, Workers] | None = None
        self._follow_up = FollowUp(args.then, spare_stdout=args.json)
        cleanup.callback(self._follow_up.stop)
        self._hold_until = self._next_check = 0.0
        self._drops, self._compiler_changed = 0, False
        self._followed: object = None  # What the command last ran on.

    def run(self) -> None:
        """Returns only if the compiler on disk is no longer the one in memory."""
        outcome = self._build(changed_at=0, hold=0)
        follower = Follower(self._workspace, self._args.poll)
        print("Watching for changes. Ctrl-C stops.", file=sys.stderr, flush=True)
        while True:
            if outcome:
                gc.collect()
                follower.wait(self._workspace, self._open and self._open[1], outcome, self._follow_up.check)
            changed_at, in_burst = follower.wait_for_quiet(self._workspace, self._check_compiler)
            if self._compiler_changed:
                return
            outcome = self._build(changed_at, _LONG_HOLD_SECONDS if in_burst or self._drops else _HOLD_SECONDS)
            self._drops = 0 if outcome else self._drops + 1

    def _build(self, changed_at: float, hold: float) -> Outcome | None:
        """None if it was dropped."""
        workspace = self._workspace = self._workspace.afresh()
        outcome, session = Outcome(), None
        self._hold_until = changed_at + hold
        self._next_check = self._hold_until if hold else time.monotonic() + _CHECK_SECONDS
        with suppress(OSError):
            os.chdir(workspace.path(workspace.current_package))  # It may have been deleted and made again.
        try:
            try:
                tree.text(workspace, SETTINGS_FILE)
                workspace.read_settings()
                cache_cap(workspace.max_size)
                store, workers = self._cache()
                session = Session(self._args, workspace, store, outcome, workers, self._check)
                session.run(self._patterns)
            except (BuildtcError, OSError) as error:
                outcome.errors.append(error)
            if outcome.errors and not outcome.outputs:
                self._hold_until = changed_at + _LONG_HOLD_SECONDS
                self._check(True)
        except _Superseded:
            return None
        finally:
            if self._open and sys.exc_info()[0] is not KeyboardInterrupt:
                self._open[2].cancel()
        if session:
            session.record()
        else:
            write_reports(self._args, outcome, workspace)
        for path in () if outcome.ok else workspace.seen.texts:
            tree.version(workspace, path)  # Even a save that changes nothing then tries again.
        outcome.report(workspace, self._args.json)
        state = (outcome.outputs, outcome.sources) if outcome.ok else None
        if state and state != self._followed:
            self._follow_up.restart()
        self._followed = state
        if session:
            tidy(workspace, store, outcome.started_ns)
        return outcome

    def _check_compiler(self) -> None:
        self._compiler_changed = compiler.has_changed()

    def _check(self, wait: bool) -> None:
        if self._drops <= _MAX_DROPS and (wait or time.monotonic() > self._next_check):
            time.sleep(max(0, self._hold_until - time.monotonic()))
            began = time.monotonic()
            if is_outdated(self._workspace):
                raise _Superseded
            self._next_check = began + max(_CHECK_SECONDS, (time.monotonic() - began) / _CHECK_SHARE)

    def _cache(self) -> tuple[Store, Workers]:
        if not self._open or self._open[0] != self._workspace.cache:
            self._open = None
            self._per_cache.close()
            store = self._per_cache.enter_context(OpenStore(self._workspace))
            store.prepare()
            workers = Workers(store, job_count(self._args))
            self._per_cache.callback(workers.close)
            self._open = (self._workspace.cache, store, workers)
        self._open[2].warm_up(_WARM_WORKERS, MODEL_STAGES)  # Also in place of any that were stopped.
        return self._open[1:]
