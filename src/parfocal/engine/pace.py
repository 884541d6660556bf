"""How fast training goes, and how much of that time it waits for images."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from parfocal.core.contracts import Batch


class Pace:
    def __init__(self) -> None:
        self._since, self._waited, self._updates = time.perf_counter(), 0.0, 0

    def timed(self, batches: Generator[Batch]) -> Generator[Batch]:
        self._since = asked = time.perf_counter()
        with closing(batches):
            for batch in batches:
                self._waited += time.perf_counter() - asked
                self._updates += 1
                yield batch
                asked = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def take(self, batch_size: int) -> dict[str, float]:
        """The figures since the last call."""
        now = time.perf_counter()
        seconds = max(now - self._since, 1e-9)
        figures = {"images_per_second": self._updates * batch_size / seconds, "data_wait": self._waited / seconds}
        self._since, self._waited, self._updates = now, 0.0, 0
        return figures
