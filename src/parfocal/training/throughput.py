"""How fast training goes, and how much of that time it waits for images."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from parfocal.core.contracts import Batch
from parfocal.core.system.processes import usable_cores
from parfocal.distributed.process_group import ProcessGroup

_HIGH_SHARE = 0.2
_SECONDS_WORTH_SAVING = 2.0


class Throughput:
    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._since, self._waited, self._updates = time.perf_counter(), 0.0, 0
        self._readings, self._all_seconds, self._all_waited = 0, 0.0, 0.0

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
        """The figures since the last call. All processes call it, and the one that waited most holds up the rest."""
        now = time.perf_counter()
        seconds = max(now - self._since, 1e-9)
        share = max(self._process_group.gather(self._waited / seconds))
        if self._readings:  # the first has the start of the workers in it
            self._all_seconds += seconds
            self._all_waited += share * seconds
        metrics = {"images_per_second": self._updates * batch_size / seconds, "data_wait": share}
        self._since, self._waited, self._updates, self._readings = now, 0.0, 0, self._readings + 1
        return metrics

    @staticmethod
    def text(taken: dict[str, float]) -> str:
        waiting = f", {taken['data_wait']:.0%} of the time waiting for them" * (taken["data_wait"] >= _HIGH_SHARE)
        return f"{taken['images_per_second']:,.1f} images/s{waiting}"

    def advice(self, workers: int, *, is_cached: bool) -> str | None:
        """What would shorten the waiting, if there was much of it."""
        if self._all_waited < max(_SECONDS_WORTH_SAVING, _HIGH_SHARE * self._all_seconds):
            return None
        cores = usable_cores() // self._process_group.host_size
        remedies = [f"raise data.workers from {workers} (there is room for {cores})"] if workers < cores else []
        remedies += [] if is_cached else ["set data.cache=true, which decodes each image only once"]
        return (
            f"Training waited for data {self._all_waited / self._all_seconds:.0%} of the time. "
            f"To go faster, {', or '.join(remedies) or 'give it more cores or lighter augmentation'}."
        )
