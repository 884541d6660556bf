"""Progress: a bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from datetime import timedelta
from typing import ClassVar, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as RichProgress

from parfocal.core.messages import log

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Counts work up to `total`. One opened inside another shows beneath it."""

    _display: ClassVar[RichProgress | None] = None

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self._title, self._total, self._done, self._done_at_start = title, total, done, done
        self._started = self._last_line = time.monotonic()
        self._owns_display = False

    def __enter__(self) -> Self:
        if Progress._display is None and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            Progress._display = RichProgress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=20),
                MofNCompleteColumn(),
                TextColumn("{task.fields[note]}", markup=False),
                TimeRemainingColumn(),
                console=Console(file=sys.stderr),
                transient=True,
                refresh_per_second=2,
                speed_estimate_period=300,
                redirect_stdout=False,
            )
            Progress._display.start()
            self._owns_display = True
        if Progress._display is not None:
            self._bar = Progress._display.add_task(self._title, total=self._total, completed=self._done, note="")
        return self

    def __exit__(self, *_: object) -> None:
        if Progress._display is not None:
            Progress._display.remove_task(self._bar)
            if self._owns_display:
                Progress._display.stop()
                Progress._display = None

    def advance(self, count: int = 1, note: str = "") -> None:
        is_first = self._done == self._done_at_start
        self._done += count
        if Progress._display is not None:
            Progress._display.update(self._bar, completed=self._done, note=note, refresh=is_first)
        elif (now := time.monotonic()) - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            throughput = (now - self._started) / max(1, self._done - self._done_at_start)
            left = timedelta(seconds=round(throughput * (self._total - self._done)))
            log.info("  ".join(filter(None, [f"{self._title} {self._done}/{self._total}", note, f"{left} left"])))
