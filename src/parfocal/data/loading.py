"""Making batches ahead of time, in worker processes."""

import signal
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from parfocal.core.contracts import Batch
from parfocal.core.errors import ParfocalError, RunFailedError, first_line
from parfocal.core.processes import STOP_SIGNALS, die_with_parent, usable_cores


class Batches(Protocol):
    def __getitem__(self, number: int, /) -> Batch: ...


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
        return cls(workers, pinned=device.type in ("cuda", "xpu"))

    def load(self, batches: Batches, numbers: range) -> Generator[Batch]:
        """Those batches, in order. No other is touched, so a resume decodes nothing that it skips."""
        workers = min(self.workers, len(numbers))
        if not workers:
            yield from (batches[number].pin_memory() if self.pinned else batches[number] for number in numbers)
            return
        with warnings.catch_warnings(), _stop_signals_blocked():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                _Reporting(batches),
                batch_size=None,
                sampler=numbers,
                num_workers=workers,
                collate_fn=_as_it_is,
                pin_memory=self.pinned,
                worker_init_fn=_start_worker,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            iterator: Any = iter(loader)
        try:
            for _ in numbers:
                try:
                    batch = next(iterator)
                except RuntimeError as error:
                    raise RunFailedError(
                        f"A loader worker failed: {first_line(error)} If memory ran out, lower data.workers."
                    ) from error
                if isinstance(batch, ParfocalError):
                    raise batch
                yield batch
        finally:
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()  # one that is stuck cannot hear the SIGTERM that PyTorch sends


@dataclass(frozen=True)
class _Reporting(Dataset[Any]):
    """Returns our own errors, because PyTorch would fold a traceback into their message."""

    batches: Batches

    def __getitem__(self, number: int) -> Batch | ParfocalError:
        try:
            return self.batches[number]
        except ParfocalError as error:
            return error


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit the mask. Ctrl-C and schedulers signal them too, and they must outlive the last save."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(_: int) -> None:
    die_with_parent()


def _as_it_is(batch: Any) -> Any:
    return batch
