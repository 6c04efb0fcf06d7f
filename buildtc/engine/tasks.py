"""Just enough of an event loop to write rules as coroutines. Importing asyncio would double a no-op build."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine, Generator

from buildtc.errors import BuildtcError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Routine = Coroutine["Future", None, Any]


class Future:
    """A value, or an error, that any number of coroutines can await."""

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.error: Exception | None = None
        self.waiting: list[Future] = []

    def __await__(self) -> Generator[Future, None, Any]:
        if not self.done:
            yield self
        if self.error:
            raise self.error.with_traceback(None)
        return self.value


class Loop:
    """`tolerate` is told of each error. If it returns, only the coroutines that await the failed one end."""

    def __init__(self, tolerate: Callable[[Exception], None]) -> None:
        self._tolerate = tolerate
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

    def fail(self, future: Future, error: Exception) -> None:
        self._tolerate(error)
        future.error = error
        self.resolve(future, None)

    def run(self, routine: Routine, wait: Callable[[], None]) -> Any:
        """Whenever every coroutine is blocked, `wait` must resolve some future, or be ready to be called again."""
        main = self.spawn(routine)
        try:
            while self._routines:
                if not self._ready:
                    wait()
                    continue
                task = self._ready.popleft()
                try:
                    self._routines[task].send(None).waiting.append(task)
                except StopIteration as stop:
                    del self._routines[task]
                    self.resolve(task, stop.value)
                except (BuildtcError, OSError) as error:
                    if task is main:
                        raise
                    del self._routines[task]
                    self.fail(task, error)
        finally:
            for unfinished in self._routines.values():
                unfinished.close()
        return main.value
