"""Regression losses, for each value."""

import torch
from torch import Tensor
from torch.nn import functional

from parfocal.tasks.regress.config import Regress


def errors_loss(errors: Tensor, settings: Regress) -> Tensor:
    if settings.loss == "huber":
        return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=settings.huber_delta)
    return errors.abs() if settings.loss == "l1" else errors.square() / 2


def masked_loss(outputs: Tensor, targets: Tensor, settings: Regress) -> tuple[Tensor, Tensor]:
    """Its sum and their number, over the targets that are not NaN."""
    is_known = ~targets.isnan()
    return errors_loss((outputs - targets.nan_to_num()) * is_known, settings).sum(), is_known.sum()
