"""Frozen features that the choice of a network has computed already, so that fitting the head need not again."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parfocal.data.dataset import Indices
from parfocal.data.transforms.preprocessing import Preprocessing


@dataclass(frozen=True)
class KnownFeatures:
    preprocessing: Preprocessing
    rows: Indices
    """In the store of the training images."""
    features: Tensor

    def find(self, rows: Indices) -> tuple[Tensor, Tensor]:
        """Which of these rows are known, and their features."""
        order, found = np.argsort(self.rows), np.flatnonzero(np.isin(rows, self.rows))
        return torch.from_numpy(found), self.features[order[self.rows[order].searchsorted(rows[found])]]
