"""The threshold for searching a gallery, and what to expect of it, from the gallery's own images.

Without the other images of its identity, an image is a stranger. With them, it is a new photo of someone enrolled.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from parfocal.data.dataset import Indices, Values

Cosines = npt.NDArray[np.float64]

COSINES_AT_ONCE = 1 << 22
Chunks = Callable[[], Iterable[tuple[int, Values]]]
"""Gives one pass over a gallery's embeddings, of length 1: some at a time, with the row of the first."""
_MOST_PROBES, _FEWEST_PROBES, _MOST_COSINES = 2000, 400, 2e8
_STRANGERS_TURNED_AWAY = 0.96
"""Of the 5 % that may be named, some is left for the estimate's own error."""
_OWN_QUANTILE = 0.05
_COPY = 0.01
"""Of the usual distance between two images: below it they are one photo, which says nothing of a new one."""
_ROUNDING = 1e-6
_FEW_IDENTITIES = 10


@dataclass(frozen=True)
class SearchTrials:
    identities: int
    strangers: Cosines
    """Of each probe with the nearest image of another identity."""
    enrolled: Cosines
    """With the nearest other image of its own, where it has one."""
    is_nearest: npt.NDArray[np.bool_]
    """Whether that beats every other identity."""

    @classmethod
    def of(cls, chunks: Chunks, labels: Indices) -> Self:
        """The work grows linearly with the gallery."""
        count = len(labels)
        wanted = min(count, _MOST_PROBES, max(_FEWEST_PROBES, int(_MOST_COSINES / count)))
        rows, parts, sums = np.linspace(0, count - 1, wanted).round().astype(int), [], []
        for start, some in chunks():
            parts.append(some[rows[(start <= rows) & (rows < start + len(some))] - start])
            sums.append(some.sum(0, np.float64))
        probes, spread = np.concatenate(parts), 1 - np.square(np.sum(sums, 0) / count).sum()
        other, own = np.full((2, wanted), -np.inf)
        for start, some in chunks():
            columns = np.arange(start, start + len(some))
            for part in np.array_split(np.arange(wanted), -(-wanted * len(some) // COSINES_AT_ONCE)):
                cosines, is_own = probes[part] @ some.T, labels[rows[part], None] == labels[columns]
                is_new = (cosines <= 1 - _COPY * spread - _ROUNDING) & (rows[part, None] != columns)
                for nearest, chosen in ((other, ~is_own), (own, is_own)):
                    nearest[part] = np.maximum(nearest[part], cosines.max(1, where=chosen & is_new, initial=-np.inf))
        has_own = np.isfinite(own)
        return cls(len(np.unique(labels)), other[np.isfinite(other)], own[has_own], (own > other)[has_own])

    def threshold(self, for_pairs: float | None) -> float | None:
        """`for_pairs` is the model's threshold for one comparison. None if there is nothing to go by."""
        bounds = [] if for_pairs is None or self.identities >= _FEW_IDENTITIES else [for_pairs]
        if len(self.strangers):
            seen = np.quantile(self.strangers, _STRANGERS_TURNED_AWAY, method="higher")
            # Few identities are unlikely to include a look-alike, and few probes miss the tail. The margin for both
            # is on Fisher's scale, which has no ceiling.
            margin = 0.5 / self.identities + 0.25 / np.sqrt(len(self.strangers))
            bounds.append(float(np.tanh(np.arctanh(seen.clip(_ROUNDING - 1, 1 - _ROUNDING)) + margin)))
        least = max(bounds, default=for_pairs)
        if not len(self.enrolled):
            return least
        usual = float(np.quantile(self.enrolled, _OWN_QUANTILE))
        # Training parts the identities that it saw further than strangers, so half of any room goes to safety.
        return usual if least is None else max(least, (least + usual) / 2)

    def strangers_named(self, threshold: float) -> float | None:
        """A new stranger may take any rank among the probes, so few of them never give 0."""
        return (
            float(((self.strangers > threshold).sum() + 1) / (len(self.strangers) + 1)) if len(self.strangers) else None
        )

    def enrolled_named(self, threshold: float) -> float | None:
        named = (self.enrolled > threshold) & self.is_nearest
        return float(named.sum() / (len(named) + 1)) if len(named) else None
