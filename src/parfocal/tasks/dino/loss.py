"""DINO's loss and schedules."""

import math

import torch
from torch import Tensor

from parfocal.config.durations import Clock
from parfocal.config.sections.fields import decided
from parfocal.tasks.dino.config import Dino


def cross_view_loss(global_views: Tensor, local_views: Tensor | None, targets: Tensor, temperature: float) -> Tensor:
    """Per sample: the mean cross-entropy of each teacher view's targets with each other view of the student.

    All are (views, samples, prototypes). The student's views are summed before they meet the targets, so there are
    two products whatever the number of views, and no log-probabilities are stored.
    """
    groups = [global_views] if local_views is None else [global_views, local_views]
    normalisers = torch.cat([(views / temperature).logsumexp(2) for views in groups])  # (views, samples)
    others = global_views.flip(0) if local_views is None else global_views.flip(0) + local_views.sum(0)
    by_teacher_view = normalisers.sum(0) - normalisers[:2] - (targets * others).sum(2) / temperature
    return by_teacher_view.sum(0) / (2 * (len(normalisers) - 1))


def patch_loss(outputs: Tensor, targets: Tensor, is_counted: Tensor, temperature: float) -> Tensor:
    """Per sample: the mean cross-entropy of its counted patches. The first two are (samples, slots, prototypes)."""
    scaled = outputs / temperature
    entropies = scaled.logsumexp(2) - (targets * scaled).sum(2)
    return (entropies * is_counted).sum(1) / is_counted.sum(1)


def teacher_temperature(settings: Dino, clock: Clock, step: int) -> float:
    epochs, epoch = round(clock.steps(settings.temperature_warmup) / clock.epoch), step // clock.epoch
    progress = 1.0 if epoch >= epochs else epoch / max(1, epochs - 1)
    final: float = decided(settings.teacher_temperature)
    return settings.warmup_temperature + (final - settings.warmup_temperature) * progress


def teacher_momentum(settings: Dino, clock: Clock, step: int) -> float:
    first: float = decided(settings.teacher_momentum)
    return 1 - (1 - first) * (1 + math.cos(math.pi * step / max(1, clock.total))) / 2
