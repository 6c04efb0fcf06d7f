"""A progress bar on stderr. It is drawn only on a terminal, and only once a build has had to wait."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    import rich.progress

_REDRAW_SECONDS = 0.08


class Progress:
    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._drawn = time.monotonic()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, finished: int, known: int, running: Sequence[str]) -> None:
        if not sys.stderr.isatty() or time.monotonic() < self._drawn + _REDRAW_SECONDS:
            return
        self._bar = self._bar or _start()
        self._bar.update(
            self._bar.task_ids[0],
            completed=finished,
            total=known + 1,
            description=", ".join(dict.fromkeys(running)),
        )
        self._bar.refresh()
        self._drawn = time.monotonic()


def _start() -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
    from rich.table import Column

    bar = Progress(
        SpinnerColumn(),
        BarColumn(bar_width=20),
        TextColumn("{task.completed} done"),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=Console(stderr=True),
        auto_refresh=False,  # No thread may be running when a worker is forked.
        transient=True,
        expand=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("")
    bar.start()
    return bar
