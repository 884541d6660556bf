"""Making batches ahead of time, in worker processes."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import torch

from parfocal.core.contracts import Batch
from parfocal.core.system.processes import usable_cores
from parfocal.core.system.spawning import for_workers, is_spawning
from parfocal.core.system.transfers import WITH_STREAMS
from parfocal.data.workers import Batches, Workers


@dataclass(frozen=True)
class Loader:
    workers: int
    pinned: bool = False

    @classmethod
    def for_device(cls, workers: int | str, device: torch.device, processes: int = 1) -> "Loader":
        if not isinstance(workers, int):
            cores = max(1, usable_cores() // processes)
            # On a CPU the network needs the cores far more than the decoder does.
            workers = min(4, cores // 4) if device.type == "cpu" else min(12, max(1, cores - 1))
        return cls(workers, pinned=device.type in WITH_STREAMS)

    def load(self, batches: Batches, numbers: range) -> Generator[Batch]:
        """Those batches, in order. No other is touched, so a resume decodes nothing that it skips."""
        count = min(self.workers, len(numbers))
        work = for_workers(batches) if count and is_spawning() else batches
        if not count or work is None:
            yield from (batches[number].pin_memory() if self.pinned else batches[number] for number in numbers)
            return
        with closing(Workers(work, numbers, count, self.pinned)) as workers:
            yield from (workers.next_batch() for _ in numbers)
