"""From a function's result or error to standard output, standard error and the exit code."""

import gc
import io
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import parfocal
from parfocal.core.errors import Interrupted, LostPeerError, ParfocalError, first_line
from parfocal.core.io.plain import plain
from parfocal.core.messages import printable
from parfocal.core.stopwatch import waiting
from parfocal.core.system.allocator import release_freed_memory, tune_allocator
from parfocal.core.system.processes import is_main_process, launched_by_torchrun

T = TypeVar("T")


def perform(action: Callable[[], T], show: Callable[[T], str], as_json: bool, debug: bool) -> None:
    tune_allocator()
    try:
        with _output_to_standard_error(), waiting():
            result = action()
    except Interrupted as interruption:
        _fail(str(interruption), interruption.exit_code, as_json)
    except KeyboardInterrupt:
        _fail("Stopped.", 128 + signal.SIGINT, as_json)
    except Exception as error:
        if debug:
            traceback.print_exc()
        message = str(error) if isinstance(error, ParfocalError) else _unforeseen(error, debug)
        _leave_cause_for_torchrun(error, message)
        _fail(message, getattr(error, "exit_code", 1), as_json, prefix="error: ")
    gc.collect()
    release_freed_memory()  # ending the process pages in more of PyTorch's libraries
    _print_result(json.dumps(plain(result)) if as_json else printable(show(result)))
    if getattr(result, "has_failed", False):
        sys.exit(1)


def imported(name: str) -> Any:
    """The package's function. Its libraries make a million lasting objects, which the collector would visit."""
    gc.disable()
    try:
        return getattr(parfocal, name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """Libraries and users' code print too, also from C and from child processes, and only the result may go out."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _unforeseen(error: Exception, debug: bool) -> str:
    return f"{type(error).__name__}: {first_line(error)}" + ("" if debug else "\nAdd --debug to see where it happened.")


def _fail(message: str, code: int, as_json: bool, prefix: str = "") -> NoReturn:
    print(prefix + printable(message), file=sys.stderr, flush=True)
    if as_json:
        _print_result(json.dumps({"error": message, "exit_code": code}))
    if launched_by_torchrun():
        os._exit(code)  # an orderly exit could wait for ever on a process group whose other members are gone
    sys.exit(code)


def _leave_cause_for_torchrun(error: Exception, message: str) -> None:
    """torchrun names as the root cause the error file with the earliest time."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # A rank that only noticed another's end must not come before it, however soon it noticed.
        moment = int(time.time()) + (60 if isinstance(error, LostPeerError) else 0)
        extra = {"py_callstack": message, "timestamp": str(moment)}
        Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": extra}}))


def _print_result(text: str) -> None:
    if not is_main_process():
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as in `parfocal predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
