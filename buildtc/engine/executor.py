"""What the engine asks of whatever runs its actions. Outputs travel as blobs in the store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from buildtc.engine.actions import Action


class Finished(NamedTuple):
    key: str
    outcome: dict[str, Any] | Exception  # The record, a BuildtcError, or a BadRead if an input was not as named.
    lane: str  # Where it ran. Actions in one lane do not overlap.
    start_ns: int
    end_ns: int
    origin: str | None = None  # The cluster that ran it, if this machine did not.


class Executor(Protocol):
    def submit(self, key: str, action: Action, origins: Mapping[str, str]) -> None:
        """`origins` has the paths of the inputs that are source files. `cache.files` reads or stores them safely."""

    def wait(self, also: Sequence[Connection] = ()) -> list[Finished]:
        """The actions that finish within a tick, or before one of `also` has something to read."""

    def titles(self) -> list[str]:
        """Of the actions that are running."""

    def cancel(self) -> None:
        """Forgets all that is unfinished, and stays ready for another build."""

    def close(self) -> None: ...
