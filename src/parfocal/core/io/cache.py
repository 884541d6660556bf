"""The user's cache folder: things that take long to derive from data, and that may be deleted between runs."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import numpy.typing as npt
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from parfocal.core.errors import RunFailedError
from parfocal.core.io.files import flush_to_disk, user_path
from parfocal.core.messages import log

CACHE_VARIABLE = "PARFOCAL_CACHE"
ELSEWHERE = f"Set {CACHE_VARIABLE} to a folder that can be written and has room."

Stamp = tuple[int, int, int]
"""A size, and the times of the last write and of the last change of any kind, which `cp -p` cannot set back."""

_SECONDS_OF_SILENT_WAITING = 5


def cache_folder() -> Path:
    named = os.environ.get(CACHE_VARIABLE)
    return user_path(named).absolute() if named else user_cache_path("parfocal", appauthor=False)


def cache_entry(kind: str, key: object) -> Path:
    """Where the thing of this `kind` lies that the `repr` of `key` stands for."""
    return cache_folder() / kind / _digest(ascii(key).encode())


def stamp(path: str | Path) -> Stamp:
    """Changes when a file is written, and when a folder gains or loses an entry."""
    try:
        status = os.stat(path)  # noqa: PTH116 (there may be millions)
    except OSError:
        return -1, -1, -1
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps(paths: Iterable[str | Path]) -> npt.NDArray[np.int64]:
    """(paths, 3)."""
    return np.fromiter(map(stamp, paths), np.dtype((np.int64, 3)))


def state_of(paths: Iterable[str | Path]) -> str:
    """A short text that changes when any of these does."""
    return _digest(stamps(paths).tobytes())


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """One process at a time. The system releases the lock of one that is killed."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        lock.acquire(timeout=_SECONDS_OF_SILENT_WAITING)
    except Timeout:
        log.info(f"Waiting for another process, which is preparing the same data in {entry.parent}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def built_once(kind: str, key: object, state: str, fill: Callable[[Path], None]) -> Path:
    """A folder with the files that `fill` wrote, once however many processes ask.

    `state` is that of what they are made from, as `state_of` gives it. With a new one they are made again, and each
    takes the place of its old self at once: a mere `touch` of the source must not take them from a run that reads them.
    """
    folder = cache_entry(kind, key)
    marker = folder / f"{_digest(state.encode())}.state"
    try:
        if not marker.exists():
            with locked(folder):
                if not marker.exists():
                    _refill(folder, fill)
                    marker.touch()
    except OSError as error:
        raise RunFailedError(f"Cannot write to {cache_folder()}: {error.strerror or error}. {ELSEWHERE}") from error
    return folder


def _refill(folder: Path, fill: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # of a process that was killed
    partial.mkdir()
    try:
        fill(partial)
        folder.mkdir(exist_ok=True)
        for old in folder.iterdir():
            if old.is_dir():
                shutil.rmtree(old)
            elif not (partial / old.name).exists():
                old.unlink()
        for file in list(partial.iterdir()):
            flush_to_disk(file)
            file.replace(folder / file.name)
        flush_to_disk(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
