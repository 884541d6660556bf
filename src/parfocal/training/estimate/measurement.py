"""A metric with its certainty, and the estimate that a run leads with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from parfocal.core.contracts import Outcomes, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.intervals import NORMAL, Interval, effective_samples, samples_of_mean, student, wilson
from parfocal.core.metrics import Metric
from parfocal.data.dataset import Indices

_JACKKNIFE_BLOCKS = 40
_WIDEST = 10.0


@dataclass(frozen=True)
class Estimate:
    """What to expect of a model on new data."""

    metric: str
    value: float
    low: float
    high: float
    """With `low`, the 95 % interval."""
    samples: int
    """The images that it rests on."""
    method: str


class Measurement(BaseModel):
    value: float
    samples: int
    effective: float
    """How many independent samples would make it as certain."""
    error: float | None = None
    """The standard error, widened as Student's t would have it. None for a share, which needs none."""
    best: float | None = 1.0
    """What a perfect model gets."""

    @classmethod
    def of(cls, scores: Scores, name: str, metric: Metric, groups: Indices | None) -> Self | None:
        """`groups` has an entry for each image of the set. None where its certainty cannot be told."""
        if not math.isfinite(value := scores.metrics.get(name, math.nan)):
            return None
        if not metric.is_share:
            return cls._by_jackknife(scores, name, metric, groups)
        if not 0 <= value <= 1:
            return None
        sizes = [own["samples"] for own in scores.details.get("per_class", {}).values()]
        effective = min(scores.samples, scores.details.get("pairs", scores.samples))
        if sizes and metric.over_classes:
            effective = min(effective, samples_of_mean(sizes))
        if groups is not None and (outcomes := scores.outcomes) is not None and outcomes.correctness is not None:
            effective *= (
                effective_samples(groups[outcomes.indices.numpy()], outcomes.correctness.numpy()) / scores.samples
            )
        elif groups is not None:
            effective = min(effective, effective_samples(groups))
        return cls(value=value, samples=scores.samples, effective=effective)

    @classmethod
    def _by_jackknife(cls, scores: Scores, name: str, metric: Metric, groups: Indices | None) -> Self | None:
        """From how the metric moves when each block of whole groups is left out in turn."""
        if (outcomes := scores.outcomes) is None or len(masks := blocks_of(outcomes, groups, _JACKKNIFE_BLOCKS)) < 2:
            return None
        try:
            values = np.array([outcomes.rescore(~mask).metrics[name] for mask in masks])
        except (BadInputError, KeyError):
            return None
        error = math.sqrt((len(values) - 1) * values.var()) * student(len(values) - 1) / NORMAL
        effective = scores.samples if groups is None else effective_samples(groups[outcomes.indices.numpy()])
        own = cls(
            value=scores.metrics[name], samples=scores.samples, effective=effective, error=error, best=metric.best
        )
        return own if math.isfinite(error) else None

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Of sets that share no group."""
        samples = sum(part.samples for part in parts)
        value = sum(part.value * part.samples for part in parts) / samples
        effective = samples**2 / sum(part.samples**2 / part.effective for part in parts)
        errors = [part.error * part.samples / samples for part in parts if part.error is not None]
        error = math.hypot(*errors) if errors else None
        return cls(value=value, samples=samples, effective=effective, error=error, best=parts[0].best)

    @property
    def interval(self) -> Interval:
        if self.error is None:
            return wilson(self.value, self.effective)
        if self.best is None or self.value == self.best:
            return self.value - NORMAL * self.error, self.value + NORMAL * self.error
        # An error cannot fall below nothing, and is skewed away from it, so the interval is even in its logarithm.
        gap = self.value - self.best
        factor = math.exp(min(NORMAL * self.error / abs(gap), _WIDEST))
        low, high = sorted((self.best + gap / factor, self.best + gap * factor))
        return low, high

    def with_more_errors(self, times: float) -> Self:
        if self.best is None:
            return self
        value = self.best + times * (self.value - self.best)
        return self.model_copy(update={"value": max(0.0, value) if self.error is None else value})

    def estimate(self, metric: str, method: str) -> Estimate:
        return Estimate(metric, self.value, *self.interval, self.samples, method)


def blocks_of(outcomes: Outcomes, groups: Indices | None, most: int) -> list[Tensor]:
    """Flags for the scored images of each of at most so many blocks, which part no group."""
    indices = outcomes.indices.numpy()
    blocks = np.unique(indices if groups is None else groups[indices], return_inverse=True)[1] % most
    return [torch.from_numpy(blocks == block) for block in np.unique(blocks)]
