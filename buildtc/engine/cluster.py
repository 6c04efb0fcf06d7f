"""The executor for a Dask cluster. Actions that may not travel go to the local executor that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from buildtc.cache.store import Store
from buildtc.engine.actions import ANYWHERE, Action
from buildtc.engine.executor import Executor, Finished
from buildtc.engine.sidecar import Sidecar, Tell
from buildtc.engine.workers import outcome_of, request_of
from buildtc.errors import BuildtcError

_TITLES_SHOWN = 8


class Cluster:
    """It adds to `warnings` each worker that it refuses. Closing it leaves the local executor open."""

    def __init__(self, local: Executor, store: Store, address: str, timeout: float, warnings: list[str]) -> None:
        def make(tell: Tell) -> object:
            from buildtc.engine.dask_client import Dispatcher

            return Dispatcher(tell, store, address, timeout)

        self._local, self._address, self._warnings, self._make = local, address, warnings, make
        self._sidecar: Sidecar | None = Sidecar(make)  # It connects while the first local actions run.
        self._failure: str | None = None
        self._unsent: list[list[Any]] = []
        self._running: dict[str, Action] = {}

    def submit(self, key: str, action: Action, origins: Mapping[str, str]) -> None:
        if action.reach != ANYWHERE:
            self._local.submit(key, action, origins)
            return
        self._running[key] = action
        self._unsent.append([key, action.stage.compiler(), *request_of(action, origins)])

    def wait(self, also: Sequence[Connection] = ()) -> list[Finished]:
        if self._failure:
            if self._running:
                raise BuildtcError(f"the Dask scheduler {self._address}: {self._failure}")
            return self._local.wait(also)
        sidecar = self._sidecar = self._sidecar or Sidecar(self._make)
        if self._unsent:
            sidecar.call("run", self._unsent)
            self._unsent = []
        finished = self._local.wait([sidecar.connection, *also])
        for kind, subject, *rest in sidecar.messages():
            if kind == "down":
                self._failure = f"{subject}. Put that right, or pass --scheduler '' to build here."
                self.close()
            elif kind == "refused":
                self._warnings.append(f"{subject}. Install the same versions on it.")
            else:
                reply, lane, start_ns, end_ns = rest
                outcome = outcome_of(self._running.pop(subject), reply)
                finished.append(Finished(subject, outcome, lane, start_ns, end_ns, self._address))
        return finished

    def titles(self) -> list[str]:
        return [*self._local.titles(), *[action.title for action in self._running.values()][:_TITLES_SHOWN]]

    def cancel(self) -> None:
        self._local.cancel()
        if self._running:
            self.close()  # The scheduler drops the tasks of a client that has gone.
        self._running, self._unsent = {}, []

    def close(self) -> None:
        if self._sidecar:
            self._sidecar.close()
            self._sidecar = None
