"""Just enough of an event loop to write rules as coroutines. Importing asyncio would double a no-op build."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine, Generator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Routine = Coroutine["Future", None, Any]


class Future:
    """A value that any number of coroutines can await."""

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.waiting: list[Future] = []

    def __await__(self) -> Generator[Future, None, Any]:
        if not self.done:
            yield self
        return self.value


class Loop:
    def __init__(self) -> None:
        self._routines: dict[Future, Routine] = {}
        self._ready: deque[Future] = deque()

    def spawn(self, routine: Routine) -> Future:
        future = Future()
        self._routines[future] = routine
        self._ready.append(future)
        return future

    def resolve(self, future: Future, value: object) -> None:
        future.done, future.value = True, value
        self._ready.extend(future.waiting)

    def run(self, routine: Routine, wait: Callable[[], None]) -> Any:
        """Whenever every coroutine is blocked, `wait` must resolve some future. The first error ends them all."""
        main = self.spawn(routine)
        try:
            while not main.done:
                if not self._ready:
                    wait()
                    continue
                task = self._ready.popleft()
                try:
                    self._routines[task].send(None).waiting.append(task)
                except StopIteration as stop:
                    del self._routines[task]
                    self.resolve(task, stop.value)
        finally:
            for unfinished in self._routines.values():
                unfinished.close()
        return main.value
