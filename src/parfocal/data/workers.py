"""Processes that make batches, such that each way in which one can fail ends in an error that names the cause.

PyTorch's `DataLoader` is not used: it raises a worker's death from a signal handler, which could tear a save, and
can hang as it shuts down after one.
"""

import atexit
import ctypes
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch

from parfocal.core.contracts import Batch
from parfocal.core.errors import ParfocalError, RunFailedError, first_line
from parfocal.core.seeding import derive_seed, seed_globals
from parfocal.core.system.exit_status import how_it_ended
from parfocal.core.system.processes import STOP_SIGNALS, become_worker
from parfocal.core.system.spawning import is_spawning, starting

_BATCHES_AHEAD = 2
"""For each worker."""
_SECONDS_TO_DIE = 0.5
_SECONDS_TO_STOP = 5


class Batches(Protocol):
    def __getitem__(self, number: int, /) -> Batch: ...


_Worker = tuple[BaseProcess, Connection]
_idle: ContextVar[list[_Worker] | None] = ContextVar("idle workers", default=None)


@contextmanager
def workers_kept() -> Iterator[None]:
    """In here a spawned worker, which takes seconds to import PyTorch, waits for more batches when it is done."""
    token = _idle.set(idle := list[_Worker]())
    try:
        yield
    finally:
        _idle.reset(token)
        _stop(idle)


def _stop(workers: list[_Worker]) -> None:
    """They get time to remove their temporary files."""
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for _, pipe in workers:
        with suppress(OSError):
            pipe.send(None)
    for process, _ in workers:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join(_SECONDS_TO_DIE)


class Workers:
    """They take turns. Each has a pipe of its own, so a dead one holds no lock that another process needs."""

    def __init__(self, batches: Batches | bytes, numbers: range, count: int, pinned: bool) -> None:
        """Forked workers get the batches, and spawned ones their pickle."""
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._numbers, self._turns, self._left = iter(numbers), deque[Connection](), len(numbers)
        self._pinner: ThreadPoolExecutor | None = None
        self._pinned = deque[Future[Batch]]()
        self._idle = _idle.get() if isinstance(batches, bytes) else None
        atexit.register(self.close)  # or Python would wait for them, as they do not hear its SIGTERM
        try:
            with _stop_signals_blocked():
                for _ in range(count):
                    process, pipe = self._idle.pop() if self._idle else self._started(batches)
                    self._processes.append(process)
                    self._pipes.append(pipe)
        except Exception as error:  # such as no memory to fork
            self.close()
            raise RunFailedError(
                f"Cannot start a loader worker: {first_line(error)}. With data.workers=0 there are none."
            ) from error
        for pipe in self._pipes if isinstance(batches, bytes) else ():
            with suppress(OSError):
                pipe.send(batches)
        for pipe in self._pipes * _BATCHES_AHEAD:
            self._ask(pipe)
        if pinned:
            device = torch.accelerator.current_device_index()  # a new thread would use the first
            self._pinner = ThreadPoolExecutor(1, "pin", torch.accelerator.set_device_index, (device,))
            self._pinned += (self._pinner.submit(self._receive_and_pin) for _ in numbers[:_BATCHES_AHEAD])

    def next_batch(self) -> Batch:
        if self._pinner is None:
            batch = self._receive()
        else:
            batch = self._pinned.popleft().result()
            self._pinned.append(self._pinner.submit(self._receive_and_pin))  # past the end it fails, unseen
        self._left -= 1
        return batch

    def close(self) -> None:
        atexit.unregister(self.close)
        workers = list(zip(self._processes, self._pipes, strict=True))
        if self._idle is not None and not self._left:
            self._idle += workers
            workers = []
        _stop(workers)
        if self._pinner is not None:
            self._pinner.shutdown(cancel_futures=True)
        for _, pipe in workers:
            pipe.close()

    def _started(self, batches: Batches | bytes) -> _Worker:
        with starting() as context:
            ours, theirs = context.Pipe()
            with theirs:  # once only the worker has this end, its death ends a read
                arguments = None if isinstance(batches, bytes) else batches, theirs, len(self._processes), os.getpid()
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
        return process, ours

    def _ask(self, pipe: Connection) -> None:
        if (number := next(self._numbers, None)) is not None:
            self._turns.append(pipe)
            with suppress(OSError):  # a death is raised when a batch is due
                pipe.send(number)

    def _receive(self) -> Batch:
        pipe = self._turns.popleft()
        try:
            if wait([pipe, *(process.sentinel for process in self._processes)]) != [pipe]:
                raise EOFError
            batch: Batch | ParfocalError = pipe.recv()
        except (RuntimeError, OSError, EOFError) as error:
            raise self._death() or _failure(error) from error
        if isinstance(batch, ParfocalError):
            raise batch
        self._ask(pipe)
        return batch

    def _receive_and_pin(self) -> Batch:
        return self._receive().pin_memory()

    def _death(self) -> RunFailedError | None:
        """A dying worker's connections break a moment before it has an exit code."""
        ended = wait([process.sentinel for process in self._processes], _SECONDS_TO_DIE)
        for process in self._processes:
            process.join(_SECONDS_TO_STOP if process.sentinel in ended else 0)
            if process.exitcode is not None:
                advice = "Lower" if process.exitcode == -9 else "To see where, try 0 for"
                return RunFailedError(f"A loader worker {how_it_ended(process.exitcode)}. {advice} data.workers.")
        return None


def _serve(batches: Batches | None, pipe: Connection, rank: int, parent: int) -> None:
    """Make the batches whose numbers arrive, until None does. It counts before those that are still to be made."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    become_worker(parent)
    torch.set_num_threads(1)
    seed_globals(derive_seed(0, "worker", rank))  # or all would draw alike, for a user's data set
    numbers = deque[int]()
    source: Callable[[], Any] = lambda: batches  # noqa: E731
    with suppress(EOFError, ConnectionError):
        while True:
            if numbers and not pipe.poll():
                pipe.send_bytes(_pickled(source, numbers.popleft()))
            elif (message := pipe.recv()) is None:
                return
            elif isinstance(message, bytes):
                source = cache(partial(pickle.loads, message))  # with the first batch, whose error a failure becomes
            else:
                numbers.append(message)


def _pickled(source: Callable[[], Batches], number: int) -> memoryview:
    """The batch, with its tensors in shared memory, or the error that stands for it."""
    try:
        batch = source()[number]
    except (Exception, SystemExit) as error:
        return ForkingPickler.dumps(error if isinstance(error, ParfocalError) else _failure(error))
    try:
        return ForkingPickler.dumps(batch)
    except (RuntimeError, OSError) as error:
        return ForkingPickler.dumps(
            RunFailedError(
                f"A loader worker cannot hand over its images: {first_line(error)}. It needs room in /dev/shm "
                "(in Docker, --shm-size) and in the temporary folder. With data.workers=0, none is needed."
            )
        )


def _failure(error: BaseException) -> RunFailedError:
    cause = type(error).__name__ + (f": {first_line(error)}" if str(error) else "")
    advice = "Lower" if isinstance(error, MemoryError) else "To see where, try 0 for"
    return RunFailedError(f"A loader worker failed with {cause}. {advice} data.workers.")


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit the mask. Ctrl-C and schedulers signal them too, and they must outlive the last save."""
    with ExitStack() as stack:
        if sys.platform == "win32":  # there they inherit that Ctrl-C is ignored
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
            stack.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, None, False)
        else:
            if is_spawning():
                resource_tracker.ensure_running()  # or its start would lift the mask
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield
