"""The failures that Parfocal explains, each with the exit code of the command."""

import difflib
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path

from parfocal.core.messages import one_cell


class ParfocalError(Exception):
    """A failure whose message is written for the user."""

    exit_code = 1


class BadInputError(ParfocalError):
    """A recipe, a file or an argument is wrong. The message names the cause and the likely fix."""

    exit_code = 2


class RunFailedError(ParfocalError):
    """The work ran and failed: it diverged, ran out of room, or did not pass a verification."""


class DivergedError(RunFailedError):
    """The steps from `step` on were not finite."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class LostPeerError(RunFailedError):
    """This rank only noticed that another has gone."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_code = 128 + int(signal_number)


def suggestion(word: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence naming the closest known words, with a leading space; empty if none is close."""
    by_folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=count, cutoff=0.6)
    return f" Did you mean {' or '.join(repr(by_folded[name]) for name in close)}?" if close else ""


def similar_path(path: Path, others: Iterable[str] = ()) -> str:
    """A `suggestion` for a path that does not exist, from its neighbours and from `others`."""
    try:
        neighbours = [entry.name for entry in path.parent.iterdir()]
    except OSError:
        neighbours = []
    return suggestion(path.name, [*neighbours, *others])


def some_of(names: Sequence[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(one_cell(str(name)) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
