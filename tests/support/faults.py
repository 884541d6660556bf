"""Training in a real process that meets a fault at a chosen moment. It is forked from one that has PyTorch loaded."""

import errno
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import parfocal
from parfocal.core.errors import ParfocalError

from support import logged
from support.forks import fork_server

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod")


@dataclass(frozen=True)
class Fault:
    kind: str
    """`kill`; or from then on `full`, where the system lets no file grow, or `read-only`."""
    path: str = ""
    """A pattern. The fault strikes just before the process changes such a path of the run folder..."""
    count: int = 1
    """...for this time."""
    delay: float = 0.0
    """A kill comes so many seconds later."""


@dataclass(frozen=True)
class Ending:
    code: int
    error: str | None = None
    changed: tuple[str, ...] = ()
    """The paths that the process set out to change, in order."""


def train_with(fault, source, overrides, output):
    forks = fork_server()
    inbox, outbox = forks.Pipe(duplex=False)
    process = forks.Process(target=_train, args=(fault, source, overrides, Path(output).absolute(), outbox))
    process.start()
    try:
        outbox.close()
        assert inbox.poll(120), "the run hangs"
        said = inbox.recv()
    except EOFError:
        said = ()
    finally:
        process.join(10)
        process.kill()
    return Ending(process.exitcode, *said)


def _train(fault, source, overrides, output, outbox):
    striker, error = Striker(fault, output), None
    try:
        parfocal.train(source, overrides, output=output, resume=True)
    except ParfocalError as failure:
        error = str(failure)
    except Exception:
        error = traceback.format_exc()
    if fault and fault.delay:
        time.sleep(10)  # for a kill that is still to come
    outbox.send((error, tuple(striker.changed)))
    os._exit(0)


class Striker:
    """Watches what this process does to files, for the rest of its life."""

    def __init__(self, fault, folder):
        self._fault, self._folder, self._matches = fault, str(folder), 0
        self.changed = []
        sys.addaudithook(self._hear)

    def _hear(self, event, arguments):
        if not (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
            return
        if not (path := str(arguments[0])).startswith(self._folder):
            return
        self.changed.append(name := path[len(self._folder) + 1 :])
        if (fault := self._fault) is None:
            return
        self._matches += (matches := bool(re.search(fault.path, name)))
        if fault.kind == "read-only" and self._matches >= fault.count:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        if matches and self._matches == fault.count:
            if fault.kind == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (40, resource.RLIM_INFINITY))
            elif fault.delay:
                threading.Timer(fault.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            else:
                os.kill(os.getpid(), signal.SIGKILL)


def timeless(run):
    clocks = ("images_per_second", "data_wait")
    return [{k: v for k, v in entry.items() if k not in clocks} for entry in logged(run, "train") + logged(run, "eval")]


def board_points(run):
    """Every point in the event files but the timings, read by TensorBoard's own code, which here hides no repeat."""
    files = sorted(Path(run, "tensorboard").glob("*tfevents*"))
    return [
        (event.step, value.tag, value.simple_value)
        for file in files
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag not in ("train/images_per_second", "train/data_wait")
    ]


def train_as_last_rank_meets(fault, job, process_group):
    if process_group.rank == process_group.size - 1:
        Striker(fault, job.folder.path)
    return job(process_group)


def end_worker(how, after=0, rank=None):
    """Ends a loader worker in one of the ways that they end. The main process is left alone."""
    seen = []
    ways = {
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exits": lambda: os._exit(3),
        "leaves quietly": lambda: os._exit(0),
        "calls exit": sys.exit,
        "out of memory": lambda: bytearray(1 << 60),
        "out of shared memory": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)),
    }

    def transform(picture):
        is_chosen = rank is None or (torch.distributed.is_initialized() and torch.distributed.get_rank() == rank)
        if is_chosen and multiprocessing.current_process().daemon:
            seen.append(None)
            if len(seen) > after:
                ways[how]()
        return picture

    return transform
