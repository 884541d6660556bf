"""Facts and settings of the operating system's processes."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
"""Forked workers share the index of a data set, and do not import PyTorch again. Elsewhere a fork is not safe."""

_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


def launched_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def torchrun_size() -> int | None:
    """How many processes it has launched, if it has launched this one."""
    return int(os.environ["WORLD_SIZE"]) if launched_by_torchrun() else None


def is_main_process() -> bool:
    """Outside a job: whether this is not one of torchrun's other ranks."""
    return not launched_by_torchrun() or os.environ["RANK"] == "0"


def die_with_parent(parent: int | None = None) -> None:
    """End this process when its parent ends, even by SIGKILL. `parent` is who that was at the start."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if parent is not None and os.getppid() != parent:
            os._exit(1)
    elif (process := multiprocessing.parent_process()) is not None:
        _end_after(process.join)
    else:  # its parent holds the other end of its standard input, which libraries must not find busy
        pipe = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _end_after(lambda: os.read(pipe, 1))


def _end_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


def pass_on(process_id: int, number: int) -> None:
    """A stop signal. On Windows, Ctrl-C has reached the whole console already, and any other would kill."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.kill(process_id, number)


def become_worker(parent: int) -> None:
    """The first call in a process that works on images for `parent`."""
    die_with_parent(parent)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)  # a fork has none of its pool's threads, and could wait for them forever


@contextmanager
def on_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with the signal's number on Ctrl-C or SIGTERM. Only the main thread can hear them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, lambda heard, _: handle(heard)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
