"""Starting processes where they are not forked, as on macOS and Windows."""

import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import ModuleType
from typing import Any

from parfocal.core.messages import log
from parfocal.core.system import processes


def is_spawning() -> bool:
    return processes.START_METHOD == "spawn"


@contextmanager
def starting() -> Iterator[Any]:
    """The context of `multiprocessing`. What it starts in here does not run the user's script again.

    So a script needs no main guard, and a notebook works.
    """
    main = sys.modules["__main__"]
    if is_spawning():
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield multiprocessing.get_context(processes.START_METHOD)
    finally:
        sys.modules["__main__"] = main


def for_workers(work: object) -> bytes | None:
    """Pickled. None where a spawned process could not load it, so that this one must do it."""
    with suppress(Exception):  # what cannot be pickled raises many kinds
        if b"__main__" not in (data := pickle.dumps(work)):
            return data
    _say_that_none_can_help()
    return None


@cache
def _say_that_none_can_help() -> None:
    log.info(
        "Images are read by this process alone, as workers could not import your data set or transform. "
        "To go faster, define it at the top of a module, and not in the script or notebook."
    )
