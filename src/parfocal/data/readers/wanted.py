"""What a task wants of a source's labels."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Wanted:
    needs_labels: bool = True
    class_depth: int | None = 1
    """So many levels of folders name a class, or all of them."""
    class_count: int | None = None
    """Given, labels are numbers below it."""
    are_identities: bool = False
    known: Sequence[str] = ()
    """The classes of the model or of the training images. They tell which column of a table is meant."""
