"""Images that cannot be read: a quick look before training, and how many are too many."""

from collections.abc import Collection

import numpy as np

from parfocal.core.errors import BadInputError, first_line, some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.decoder import decode

_MOST_CLASSES = 1000
_TRIES_PER_CLASS = 20
_A_FEW = 5


def check_readable(images: Dataset) -> None:
    """Refuse a set in which nothing can be read, and warn of a class in which nothing can."""
    order, failures = np.argsort(images.labels, kind="stable"), {}
    starts = np.flatnonzero(np.diff(images.labels[order])) + 1
    for members in (tried := np.split(order, starts[:_MOST_CLASSES])[:_MOST_CLASSES]):
        if failure := _failure(images, members[:: -(-len(members) // _TRIES_PER_CLASS)]):
            failures[images.classes[images.label(members[0])]] = failure
    if failures:
        example = f"For example, {next(iter(failures.values()))}. Convert them to JPEG or PNG, or remove them."
        if len(failures) == len(tried):
            raise BadInputError(f"The images of {images.origin} cannot be read. {example}")
        log.warning(f"In {images.origin}, the images of {some_of(list(failures))} cannot be read. {example}")


def _failure(images: Dataset, indices: Indices) -> str | None:
    """Why the last of these images cannot be read, unless one of them can."""
    failure = None
    for index in indices:
        try:
            with images.open(index) as image:
                decode(image, channels=1, shrink=8)
        except Exception as error:
            failure = f"{images.name(index)}: {first_line(error)}"
        else:
            return None
    return failure


def check_unreadable(names: Collection[str], size: int, share: float) -> None:
    """Stop once too many of the images in a set of this size could not be read."""
    if len(names) > (allowed := max(_A_FEW, int(share * size + 1e-9)) if share else 0):
        raise BadInputError(
            f"{len(names):,} images could not be read, and data.max_unreadable={share:g} allows {allowed:,} of "
            f"{size:,}: {some_of(sorted(names))}. Mend or remove them, or raise data.max_unreadable."
        )
