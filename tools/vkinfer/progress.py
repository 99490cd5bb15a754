"""Progress on stderr: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from vkinfer.output import note

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that ends sooner shows nothing, and doesn't pay for importing rich.
_BAR_AFTER_SECONDS = 0.5
_FIRST_LINE_AFTER_SECONDS = 2.0
_SECONDS_BETWEEN_BARS = 0.1
_SECONDS_BETWEEN_LINES = 10.0


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class ProgressBar:
    """A `Progress` callback that shows one task at a time. Amounts must grow in step with the time they take."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._bar: Progress | None = None
        self._label: str | None = None
        self._started = self._done_at_start = self._done = self._due = 0.0

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def __call__(self, label: str, done: float, total: float) -> None:
        now = self._clock()
        if done >= total:
            self.clear()
            return
        if label != self._label or done < self._done:
            self.clear()
            self._label, self._started, self._done_at_start = label, now, done
            self._due = now + (_BAR_AFTER_SECONDS if self._terminal else _FIRST_LINE_AFTER_SECONDS)
        self._done = done
        if now < self._due or done == self._done_at_start:
            return
        left = duration((now - self._started) * (total - done) / (done - self._done_at_start))
        status = f"{int(100 * done / total)}%, {left} left"
        if self._terminal:
            self._draw(label, done / total, status)
            self._due = now + _SECONDS_BETWEEN_BARS
        else:
            note(f"{label}: {status}")
            self._due = now + _SECONDS_BETWEEN_LINES

    def clear(self) -> None:
        """Takes the bar off the screen, so that other output can follow."""
        self._label = None
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _draw(self, label: str, fraction: float, status: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
            # A thread that redraws by itself would take time from a benchmark's samples.
            self._bar = Progress(
                *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._bar.add_task(label, total=1, status=status)
        self._bar.update(self._bar.task_ids[0], completed=fraction, status=status)
        self._bar.start()
        self._bar.refresh()
