"""A metric with its certainty, and the estimate that a run leads with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from parfocal.core.contracts import Scores
from parfocal.core.intervals import Interval, effective_samples, wilson
from parfocal.data.dataset import Indices

_MEANS_OVER_CLASSES = ("mean_recall", "map", "mean_f1")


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

    @classmethod
    def of(cls, scores: Scores, metric: str, groups: Indices | None) -> Self | None:
        """`groups` has an entry for each image of the set. None for a task's own metric that is no share."""
        if not 0 <= (value := scores.metrics.get(metric, -1)) <= 1:
            return None
        sizes = [figures["samples"] for figures in scores.details.get("per_class", {}).values()]
        effective = min(scores.samples, scores.details.get("pairs", scores.samples))
        if sizes and metric in _MEANS_OVER_CLASSES:
            effective = min(effective, len(sizes) ** 2 / sum(1 / size for size in sizes))
        if groups is not None and (outcomes := scores.outcomes) is not None and outcomes.correctness is not None:
            effective *= (
                effective_samples(groups[outcomes.indices.numpy()], outcomes.correctness.numpy()) / scores.samples
            )
        elif groups is not None:
            effective = min(effective, effective_samples(groups))
        return cls(value=value, samples=scores.samples, effective=effective)

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Of sets that share no group."""
        samples = sum(part.samples for part in parts)
        value = sum(part.value * part.samples for part in parts) / samples
        effective = samples**2 / sum(part.samples**2 / part.effective for part in parts)
        return cls(value=value, samples=samples, effective=effective)

    @property
    def interval(self) -> Interval:
        return wilson(self.value, self.effective)

    def estimate(self, metric: str, method: str) -> Estimate:
        return Estimate(metric, self.value, *self.interval, self.samples, method)
