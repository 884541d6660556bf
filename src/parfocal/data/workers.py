"""PyTorch's loader workers, such that each way in which one can fail ends in an error that names the cause."""

import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from parfocal.core.contracts import Batch
from parfocal.core.errors import ParfocalError, RunFailedError, first_line
from parfocal.core.system.exit_status import how_it_ended
from parfocal.core.system.processes import STOP_SIGNALS, die_with_parent

_SECONDS_TO_DIE = 0.5


class Batches(Protocol):
    def __getitem__(self, number: int, /) -> Batch: ...


class Workers:
    def __init__(self, batches: Batches, numbers: range, count: int, pinned: bool) -> None:
        with warnings.catch_warnings(), _stop_signals_blocked():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                _Reporting(batches),
                batch_size=None,
                sampler=numbers,
                num_workers=count,
                collate_fn=_as_it_is,
                pin_memory=pinned,
                worker_init_fn=_start_worker,
                multiprocessing_context="fork" if sys.platform == "linux" else None,  # to share the index
                generator=torch.Generator(),  # or it would draw from the global one
            )
            try:
                iterator: Any = iter(loader)
                signal_handling._remove_worker_pids(id(iterator))
            except Exception as error:  # no memory to fork, or a transform that cannot be pickled
                raise RunFailedError(
                    f"Cannot start a loader worker: {first_line(error)}. With data.workers=0 there are none."
                ) from error
        iterator._worker_pids_set = False  # we watch them, and only in `next_batch`
        self._iterator, self._processes = iterator, iterator._workers

    def next_batch(self) -> Batch:
        try:
            with self._watched():
                if death := self._death():
                    raise death
                batch: Batch | ParfocalError = next(self._iterator)
        except (RuntimeError, OSError, EOFError) as error:
            raise self._death(_SECONDS_TO_DIE) or _failure(error) from error
        if isinstance(batch, ParfocalError):
            raise batch
        return batch

    def close(self) -> None:
        if self._death():
            self._kill()
            self._iterator._workers_done_event = threading.Event()  # the dead one may hold the lock of theirs
        self._iterator._shutdown_workers()
        self._kill()  # one that is stuck cannot hear the SIGTERM that PyTorch sends

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """PyTorch raises from a signal handler when a worker dies. That must end a wait, and never tear a save."""
        signal_handling._set_worker_pids(id(self._iterator), tuple(process.pid for process in self._processes))
        try:
            yield
        finally:
            signal_handling._remove_worker_pids(id(self._iterator))

    def _death(self, patience: float = 0) -> RunFailedError | None:
        """A dying worker's connections break a moment before it has an exit code."""
        for process in self._processes:
            process.join(patience / len(self._processes))
            if process.exitcode is not None:
                advice = "Lower" if process.exitcode == -9 else "To see where, try 0 for"
                return RunFailedError(f"A loader worker {how_it_ended(process.exitcode)}. {advice} data.workers.")
        return None

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()


@dataclass(frozen=True)
class _Pickled:
    """Arrives as the object itself. A queue pickles in a thread of its own, which drops what fails: a hang."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


@dataclass(frozen=True)
class _Reporting(Dataset[Any]):
    """Returns errors, because PyTorch would fold a traceback into their message."""

    batches: Batches

    def __getitem__(self, number: int) -> _Pickled | ParfocalError:
        try:
            batch = self.batches[number]
        except ParfocalError as error:
            return error
        except (Exception, SystemExit) as error:
            return _failure(error)
        try:
            return _Pickled(bytes(ForkingPickler.dumps(batch)))
        except (RuntimeError, OSError) as error:
            return RunFailedError(
                f"A loader worker cannot hand over its images: {first_line(error)}. It needs room in /dev/shm "
                "(in Docker, --shm-size) and in the temporary folder. With data.workers=0, none is needed."
            )


def _failure(error: BaseException) -> RunFailedError:
    cause = type(error).__name__ + (f": {first_line(error)}" if str(error) else "")
    advice = "Lower" if isinstance(error, MemoryError) else "To see where, try 0 for"
    return RunFailedError(f"A loader worker failed with {cause}. {advice} data.workers.")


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
