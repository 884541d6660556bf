"""Which weights are the best so far, and when to give up on better ones."""

from collections.abc import Mapping

from pydantic import BaseModel, Field

from parfocal.config.recipe import EarlyStopping
from parfocal.core.contracts import Scores
from parfocal.core.metrics import Metric
from parfocal.training.estimate.evidence import Evidence, merit
from parfocal.training.runs.record import BestModel


class Selection(BaseModel):
    """Saved in each checkpoint."""

    best: BestModel | None = None
    evaluated_at: int | None = None
    at_start: dict[str, float] = Field(default_factory=dict)
    """The metric on each validation set before step 0, if it was evaluated then."""
    mark: float | None = None
    """The metric, times its sign, at its last gain that counted."""
    without_gain: int = 0
    evidence: Evidence = Field(default_factory=Evidence)

    def consider(self, candidates: list[BestModel], metric: Metric, stopping: EarlyStopping) -> BestModel | None:
        """Take in one evaluation, and return the candidate that becomes the best, if one does. Ties go to the later."""
        self.evaluated_at = candidates[0].step
        if candidates[0].chosen_by is None:
            self.best = candidates[-1]
            return self.best

        def merit_of(one: BestModel) -> tuple[float, float]:
            return merit(one.metrics[str(one.chosen_by)], one.loss, metric)

        leader = max(candidates, key=merit_of)
        value = merit_of(leader)[0]
        if self.mark is None or value > self.mark + stopping.min_gain:
            self.mark, self.without_gain = value, 0
        else:
            self.without_gain += 1
        if self.best is not None and merit_of(leader) < merit_of(self.best):
            return None
        self.best = leader
        return leader

    def has_given_up(self, stopping: EarlyStopping) -> bool:
        return stopping.patience is not None and self.without_gain >= stopping.patience


def candidate(step: int, weights: str, scores: Mapping[str, Scores], metric: str) -> BestModel:
    if not scores:
        return BestModel(step=step, weights=weights)
    first = next(iter(scores.values()))
    return BestModel(
        step=step,
        weights=weights,
        chosen_by=metric,
        metrics=joined_metrics(scores),
        loss=first.finite_loss,
        **first.details,
    )


def joined_metrics(scores: Mapping[str, Scores]) -> dict[str, float]:
    """The first set's metrics under their plain names, and the others' as `set/metric`."""
    return {
        f"{name}/{metric}" if place else metric: value
        for place, (name, one) in enumerate(scores.items())
        for metric, value in one.metrics.items()
    }
