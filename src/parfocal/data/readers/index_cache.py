"""Keeping the index of a large set on disk, for as long as what it was read from stays the same."""

import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from parfocal.core.errors import RunFailedError
from parfocal.core.io.cache import ELSEWHERE, Stamp, cache_entry, locked, stamp, stamps
from parfocal.core.io.files import replacing
from parfocal.core.messages import log
from parfocal.data.texts import NamedArrays, Texts

INDEX_VERSION = 3
"""Raise it whenever a reader would index the same data differently."""
FEWEST_CACHED = 10_000
"""A smaller set is read anew each time, which is quick and can never be out of date."""
SETTLING_SECONDS = 2.0
"""The coarsest file times. A second change within that time of the first may leave no trace."""

Watch = Callable[[str | Path], None]


def cached_index(
    key: object, build: Callable[[Watch], tuple[int, NamedArrays]], fewest: int | None = None
) -> NamedArrays:
    """The arrays that `build` returns after its count of samples, from the cache if they are still right.

    `build` calls its argument with each file and folder that it depends on, before reading it. `key` holds all else
    that it depends on, with paths resolved. Of several processes, one builds and the others wait for it.
    `fewest` takes the place of `FEWEST_CACHED`.
    """
    path = cache_entry(f"index-{INDEX_VERSION}", key).with_suffix(".npz")
    if (arrays := _current(path)) is not None:
        return arrays
    with ExitStack() as stack:
        with suppress(OSError):  # without a cache, each process builds its own
            stack.enter_context(locked(path))
        if (arrays := _current(path)) is not None:
            return arrays
        watched, started = dict[str, Stamp](), time.time_ns()

        def watch(source: str | Path) -> None:
            watched.setdefault(str(Path(source).absolute()), stamp(source))

        count, arrays = build(watch)
        seen = np.array(list(watched.values()), np.int64).reshape(-1, 3)
        is_settling = (seen[:, 1:] > started - SETTLING_SECONDS * 1e9) & (seen[:, 1:] <= time.time_ns())
        if count >= (fewest or FEWEST_CACHED) and not is_settling.any():
            _save(path, {**arrays, **Texts.of(watched).as_arrays("watched"), "watched.stamps": seen})
        return arrays


def _current(path: Path) -> NamedArrays | None:
    """None for one that is absent, out of date, or damaged, which its checksums tell."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            if np.array_equal(stamps(Texts.from_arrays(stored, "watched")), stored["watched.stamps"]):
                return {name: stored[name] for name in stored.files if not name.startswith("watched.")}
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile):
        pass
    return None


def _save(path: Path, arrays: dict[str, Any]) -> None:
    try:
        with replacing(path) as temporary:
            np.savez(temporary, **arrays)
    except (OSError, RunFailedError) as error:
        log.warning(f"The index is not kept, so the data will be listed again next time. {error} {ELSEWHERE}")
