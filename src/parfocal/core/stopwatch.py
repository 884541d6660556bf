"""When the user's wait began. For the command line that is before PyTorch is imported."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_began: ContextVar[float] = ContextVar("began")


@contextmanager
def waiting() -> Iterator[None]:
    token = _began.set(time.time())
    try:
        yield
    finally:
        _began.reset(token)


def began() -> float:
    """On the wall clock, which other processes share."""
    return _began.get(time.time())
