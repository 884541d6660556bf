"""What tells an unknown image: the few directions in which the embeddings of the training images lie.

An image of their kind has most of its embedding in those, and another has not. No image can be told from them.
"""

import base64
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from parfocal.data.dataset import Indices, Values

MOST_IMAGES = 500
_FEWEST_GROUPS = 5
_MOST_DIRECTIONS = 32
_PER_DIRECTION = 4
"""At least so many images, and so many values of the embedding. Else the directions would span any image."""
_FOLDS = 5
_ROUNDING = 1e-3
"""Of the stored directions."""
_FLAGGED = 0.02
"""Of new images of the same kind. Those from another day or camera are flagged more often."""


def unit_rows(values: Values) -> Values:
    values = np.nan_to_num(np.asarray(values, np.float32), posinf=0, neginf=0)
    return np.asarray(values / np.sqrt(np.einsum("ij,ij->i", values, values)).clip(1e-12)[:, None])


def stored_bytes(width: int) -> int:
    """The most that it adds to a file, for embeddings of this width."""
    return min(_MOST_DIRECTIONS, width // _PER_DIRECTION) * (8 * width // 3 + 8)


class Familiar(BaseModel):
    model_config = ConfigDict(frozen=True)

    directions: tuple[str, ...]
    """Each is float16, little-endian, in base64, and has length 1."""
    threshold: float
    """An image is unknown if its embedding, at length 1, has less than this length along them."""

    @classmethod
    def of(cls, embeddings: Values, groups: Indices) -> Self | None:
        """None for too few images."""
        some = np.linspace(0, len(groups) - 1, min(len(groups), 2 * MOST_IMAGES)).astype(int)
        units, group = unit_rows(embeddings[some]), np.unique(groups[some], return_inverse=True)[1]
        if group.max(initial=0) < _FEWEST_GROUPS - 1:
            return None
        count = max(1, min(_MOST_DIRECTIONS, min(units.shape) // _PER_DIRECTION))
        # A group is left out whole, or its near-duplicates would vouch for each other.
        folds = [group % _FOLDS == fold for fold in range(_FOLDS)]
        unseen = np.concatenate([_lengths(units[held], _directions(units[~held], count)) for held in folds])
        directions, threshold = _directions(units, count), float(np.quantile(unseen, _FLAGGED, method="lower"))
        encoded = (base64.b64encode(one.astype("<f2").tobytes()).decode() for one in directions)
        return cls(directions=tuple(encoded), threshold=threshold - _ROUNDING)

    def allowing(self, held_out: Values) -> Self:
        """New images lie further out where training has drawn its own together, or another camera took them."""
        if not len(held_out):
            return self
        least = np.quantile(_lengths(unit_rows(held_out), self._decoded), _FLAGGED, method="higher") - _ROUNDING
        return self.model_copy(update={"threshold": min(self.threshold, float(least))})

    def are_unknown(self, embeddings: Values) -> list[bool]:
        return [length < self.threshold for length in _lengths(unit_rows(embeddings), self._decoded).tolist()]

    @cached_property
    def _decoded(self) -> Values:
        return np.stack([np.frombuffer(base64.b64decode(one), "<f2") for one in self.directions]).astype(np.float32)


def _directions(units: Values, count: int) -> Values:
    return np.asarray(np.linalg.svd(units, full_matrices=False)[2][:count])


def _lengths(units: Values, directions: Values) -> Values:
    return np.asarray(np.linalg.norm(np.einsum("ij,kj->ik", units, directions), axis=1))
