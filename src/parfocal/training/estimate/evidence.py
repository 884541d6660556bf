"""What a run's evaluations say of new data, once the luck of picking the best of them is taken out."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from pydantic import BaseModel, Field

from parfocal.core.contracts import Scores
from parfocal.core.errors import BadInputError
from parfocal.core.intervals import NORMAL
from parfocal.data.dataset import Dataset
from parfocal.training.estimate.measurement import Estimate, Measurement

_PARTS = 5
_USUAL_CHANGE = 0.25
"""Fine-tuning changes the errors of a fitted head by about this share of them, either way."""
_DISAGREEMENT = 0.7
"""The images that only one of two such models gets right, as a share of the errors of one."""


class _Part(BaseModel):
    """One evaluation, as seen from one part of the validation set."""

    merit: tuple[float, float]
    """On the other parts."""
    value: float
    samples: int


class Evidence(BaseModel):
    """Saved in each checkpoint."""

    looks: int = 0
    first: Measurement | None = None
    last: Measurement | None = None
    best: Measurement | None = None
    best_by_part: list[_Part] = Field(default_factory=list)
    picks: list[_Part] = Field(default_factory=list)
    """For each part, the evaluation that the other parts would have picked."""
    head: Measurement | None = None
    """The fitted head's, cross-validated."""

    def observe(self, scores: Scores, metric: str, images: Dataset, *, step: int, is_best: bool) -> None:
        parts = _by_part(scores, metric, images)
        self.looks, self.last = self.looks + 1, Measurement.of(scores, metric, images.groups)
        self.first = self.last if step == 0 else self.first
        if is_best:
            self.best, self.best_by_part = self.last, parts
        pairs = zip(parts, self.picks if len(self.picks) == len(parts) else parts, strict=True)
        self.picks = [new if new.merit >= old.merit else old for new, old in pairs]

    def estimate(self, metric: str, step: int, source: str) -> Estimate | None:
        """For the weights of this step. `source` is what to call the validation images."""
        validated = self._validated()
        if (head := self.head) is not None:
            method = f"cross-validation of the fitted head on {head.samples:,} images"
            if step == 0:
                return head.estimate(metric, method)
            if (tuned := self._fine_tuned(head, validated)) is not None:
                basis = f"with its gain from fine-tuning on {validated.samples:,} of them" if validated else ""
                return Estimate(metric, *tuned, head.samples, f"{method}, {basis or 'widened for fine-tuning'}")
        if validated is None:
            return None
        luck = f", less the luck of picking the best of {self.looks} evaluations" if self.looks > 1 else ""
        return validated.estimate(metric, f"{validated.samples:,} {source}{luck}")

    def _validated(self) -> Measurement | None:
        if self.best is None or self.last is None:
            return self.last
        if self.picks and len(self.picks) == len(self.best_by_part):
            luck = sum(
                (own.value - pick.value) * own.samples for own, pick in zip(self.best_by_part, self.picks, strict=True)
            )
            luck /= sum(part.samples for part in self.picks)
        else:
            # The last weights were not picked. Where they are far worse, luck gave no more than it can to a maximum.
            error = (self.best.value - self.best.interval[0]) / NORMAL
            luck = min(self.best.value - self.last.value, error * math.sqrt(2 * math.log(self.looks)))
        return self.best.model_copy(update={"value": max(0.0, self.best.value - max(0.0, luck))})

    def _fine_tuned(self, head: Measurement, validated: Measurement | None) -> tuple[float, float, float] | None:
        """The head's figure, plus as much of the measured gain as its noise lets one believe.

        None if the gain is beyond chance: the head then says little about this model.
        """
        errors = max(1 - head.value, 1 / head.effective)
        gain, weight, prior = 0.0, 0.0, (_USUAL_CHANGE * errors) ** 2
        if validated is not None:
            if self.first is None or self.best is None:
                return None
            # Shrinking the gain discounts its luck already. Taking that out first would count it twice.
            gain, count = self.best.value - self.first.value, validated.effective
            noise = max(gain, _DISAGREEMENT * errors, 1 / count) / count
            if validated.value - self.first.value > NORMAL * math.sqrt(noise):
                return None
            weight = prior / (prior + noise)
        value, doubt = min(1.0, max(0.0, head.value + weight * gain)), NORMAL * math.sqrt(prior * (1 - weight))
        below, above = (math.hypot(end - head.value, doubt) for end in head.interval)
        return value, max(0.0, value - below), min(1.0, value + above)


def _by_part(scores: Scores, metric: str, images: Dataset) -> list[_Part]:
    """Empty where the task cannot score some of the images, or some part has nothing to score."""
    if (outcomes := scores.outcomes) is None:
        return []
    groups = np.unique(images.group_numbers()[outcomes.indices.numpy()], return_inverse=True)[1]
    masks: Sequence[torch.Tensor] = [torch.from_numpy(groups % _PARTS == part) for part in np.unique(groups % _PARTS)]
    with suppress(BadInputError, KeyError):
        pairs = [(outcomes.rescore(mask), outcomes.rescore(~mask)) for mask in masks]
        return [
            _Part(merit=_merit(rest, metric), value=own.metrics[metric], samples=own.samples) for own, rest in pairs
        ]
    return []


def _merit(scores: Scores, metric: str) -> tuple[float, float]:
    loss = scores.loss if scores.loss is not None and math.isfinite(scores.loss) else torch.finfo().max
    return scores.metrics[metric], -loss
