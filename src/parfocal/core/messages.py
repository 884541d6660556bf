"""Messages for people. They go to standard error through the `parfocal` logger."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape what a terminal would obey or choke on: file and class names come from anywhere."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_cell(text: str) -> str:
    """A name that cannot pass for more columns or lines of the output."""
    return printable(text).replace("\t", "\\t").replace("\n", "\\n")


def columns(rows: Sequence[Sequence[str]], *left: int) -> str:
    """A table. The first column is aligned left, as are those at these places, and the others right."""
    cells = [list(map(one_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [str.ljust if place in (0, *left) else str.rjust for place in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(sides, row, widths, strict=True)).rstrip()
        for row in cells
    )


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        try:
            # Looked up each time, since a progress bar replaces the stream while it is shown.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:  # a closed terminal must not end a run
            return


log = logging.getLogger("parfocal")
log.addHandler(_StandardError())
log.setLevel(logging.INFO)
log.propagate = False


@contextmanager
def said_once() -> Iterator[None]:
    """For several runs on the same data, which would each describe it."""
    said = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        return not was_said

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def quiet(when: bool = True) -> Iterator[None]:
    """Hold back notes and warnings that another process gives too."""
    level = log.level
    log.setLevel(max(level, logging.ERROR) if when else level)
    try:
        yield
    finally:
        log.setLevel(level)
