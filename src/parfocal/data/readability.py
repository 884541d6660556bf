"""A quick look at each class before training, so that images which cannot be read are not found hours later."""

import numpy as np

from parfocal.core.errors import BadInputError, first_line, some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decoding import decode

_MOST_CLASSES = 1000
_TRIES_PER_CLASS = 20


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
