"""glibc's allocator, set for large tensors. It lasts for a whole process, so only the command sets it."""

import ctypes
import os
import platform
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TUNABLES = {
    # Keep freed memory: faulting in fresh pages can take a third of a training step on a CPU.
    "mmap_max": 0,
    "trim_threshold": 2**62,
    # Aligning a tensor leaves slivers beside it. If those are cached, freed tensors never merge and the heap grows.
    "tcache_count": 0,
    "mxfast": 0,
    "hugetlb": 1,
}
TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())


def tune_allocator() -> None:
    """Some settings are read only as a process starts, so the command starts itself again, before anything heavy.

    It keeps its process id, and the ranks that it launches inherit the settings. The user's own settings win.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_set = "glibc.malloc" in tunables or any(
        name.startswith("MALLOC_") and "ARENA" not in name for name in os.environ
    )
    if is_set or platform.libc_ver()[0] != "glibc":
        return
    if _is_the_command():
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            os.environ | {"GLIBC_TUNABLES": ":".join(filter(None, [tunables, TUNABLES]))},
        )
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Hand what the allocator has kept back to the system, before work that could not reuse it. It sets nothing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_the_command() -> bool:
    """A program that merely calls our `main` must not be run twice."""
    start = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return bool(sys.executable) and "torch" not in sys.modules and Path(start[-1] if start else "").name == "parfocal"
