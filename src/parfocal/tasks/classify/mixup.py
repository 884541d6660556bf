"""Mixup and CutMix. What is mixed, and with whom, follows from the seed and the step alone."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parfocal.config.sections.augment import Augment
from parfocal.core.contracts import Batch
from parfocal.core.seeding import numpy_random
from parfocal.core.system.transfers import upload
from parfocal.data.dataset import Indices


@dataclass(frozen=True)
class Mix:
    """The decisions of one step."""

    partners: Indices
    """For each row of the step, the row that is mixed into it."""
    own_share: float
    box: tuple[slice, slice] | None
    """CutMix's rows and columns; None for mixup."""

    def partner_rows(self, batch: Batch, rows: range) -> Tensor:
        partners = torch.from_numpy(self.partners[rows.start : rows.stop] - batch.first_row)
        return upload(partners, batch.labels.device)

    def images(self, own: Tensor, other: Tensor) -> Tensor:
        """Mix into `own`, in place."""
        if self.box is None:
            return own.lerp_(other, 1 - self.own_share)
        own[..., self.box[0], self.box[1]] = other[..., self.box[0], self.box[1]]
        return own


@dataclass(frozen=True)
class Mixer:
    settings: Augment
    seed: int
    batch_size: int
    group: int
    size: tuple[int, int]

    @property
    def is_on(self) -> bool:
        return bool((self.settings.mixup or self.settings.cutmix) and self.settings.mix_probability)

    def plan(self, step: int) -> Mix | None:
        settings = self.settings
        if not self.is_on or (random := numpy_random(self.seed, "mix", step)).rand() >= settings.mix_probability:
            return None
        cuts = not settings.mixup or (settings.cutmix > 0 and random.rand() < settings.cutmix_share)
        alpha = settings.cutmix if cuts else settings.mixup
        own_share = float(random.beta(alpha, alpha))
        groups = np.arange(self.batch_size).reshape(-1, self.group)
        paired = groups[:, ::-1] if settings.mix_partner == "reversed" else [random.permutation(g) for g in groups]
        if not cuts:
            return Mix(np.ravel(paired).copy(), own_share, None)
        rows, columns = (_span(side, math.sqrt(1 - own_share), int(random.randint(side))) for side in self.size)
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        return Mix(np.ravel(paired).copy(), 1 - area / math.prod(self.size), (rows, columns))


def _span(side: int, share: float, centre: int) -> slice:
    half = int(side * share) // 2
    return slice(max(0, centre - half), min(side, centre + half))
