"""Finding images that were resized or compressed again, by their thumbnails, without comparing all pairs."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
from PIL import Image

from parfocal.core.seeding import numpy_random

SIDE = 12

_MOST_DIFFERENCE = 6
"""Grey levels, in any one cell of two thumbnails that are alike."""
_LEAST_CONTRAST = 8 * _MOST_DIFFERENCE
"""Nearly blank images are all alike, which says nothing."""
_SORTINGS = 12
_DIRECTIONS = 24
_ROWS_AT_ONCE = 1 << 16

Thumbnails = npt.NDArray[np.uint8]
"""(images, SIDE²)."""


def thumbnail(picture: Image.Image) -> npt.NDArray[np.uint8]:
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()


def alike(thumbnails: Thumbnails) -> list[list[int]]:
    """Groups of rows, each of which is like another of its group."""
    usable = np.flatnonzero(np.ptp(thumbnails, axis=1) >= _LEAST_CONTRAST)
    group_of: dict[int, set[int]] = {}
    for sorting in range(_SORTINGS if len(usable) > 1 else 0):
        for first, second in _alike_neighbours(thumbnails, usable[_order(thumbnails, sorting)[usable].argsort()]):
            smaller, larger = sorted((group_of.setdefault(row, {row}) for row in (first, second)), key=len)
            if smaller is not larger:
                larger |= smaller
                group_of |= dict.fromkeys(smaller, larger)
    return sorted(sorted(group) for group in {id(group): group for group in group_of.values()}.values())


def _order(thumbnails: Thumbnails, sorting: int) -> npt.NDArray[np.float64]:
    """A key that is close for alike thumbnails: the sides that they take of random planes, then one projection."""
    directions = numpy_random(0, "likeness", sorting).normal(size=(SIDE**2, _DIRECTIONS + 1)).astype(np.float32)
    directions -= directions.mean(0)  # or brightness alone would decide most sides
    keys = []
    for start in range(0, len(thumbnails), _ROWS_AT_ONCE):
        projected = thumbnails[start : start + _ROWS_AT_ONCE].astype(np.float32) @ directions
        keys.append((projected[:, 1:] > 0) @ 2.0 ** np.arange(_DIRECTIONS) + projected[:, 0] / (4 * 255 * SIDE**2))
    return np.concatenate(keys)


def _alike_neighbours(thumbnails: Thumbnails, order: npt.NDArray[np.intp]) -> Iterator[list[int]]:
    for start in range(0, len(order) - 1, _ROWS_AT_ONCE):
        rows = order[start : start + _ROWS_AT_ONCE + 1]
        differences = np.abs(np.diff(thumbnails[rows].astype(np.int16), axis=0)).max(1)
        yield from np.stack([rows[:-1], rows[1:]], 1)[differences <= _MOST_DIFFERENCE].tolist()
