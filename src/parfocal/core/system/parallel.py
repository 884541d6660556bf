"""One function over many items, on all cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from parfocal.core.errors import RunFailedError
from parfocal.core.system.processes import become_worker, usable_cores
from parfocal.core.system.spawning import for_workers, is_spawning, starting

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 61
"""Windows can wait for no more."""
_function: Callable[[Any], Any]


@contextmanager
def on_all_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterator[Result]]:
    """The results, in order. Enter this before a progress bar, whose thread a fork must not catch holding a lock."""
    workers = min(usable_cores(), len(items), _MOST_WORKERS)
    if workers < 2 or multiprocessing.current_process().daemon or (is_spawning() and for_workers(function) is None):
        yield map(function, items)
        return
    with starting() as context:
        pool = ProcessPoolExecutor(workers, context, _start_worker, (function, os.getpid()))
    try:
        with starting():  # it starts its processes as it is given work
            results = pool.map(_call, items)
        yield results
    except BrokenProcessPool as error:
        raise RunFailedError("A worker process died: memory ran out, or a decoder crashed.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback
    become_worker(parent)


def _call(item: Any) -> Any:
    return _function(item)
