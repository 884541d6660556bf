"""Scoring a finished regression model. Columns are matched to its targets by name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch

from parfocal.core.contracts import Runner, Scores
from parfocal.data.dataset import Dataset
from parfocal.data.splits.reader import Reader
from parfocal.inference.evaluator import Evaluator
from parfocal.inference.features import indexed_features
from parfocal.tasks.regress.config import RegressRecipe
from parfocal.tasks.regress.data.reader import valued
from parfocal.tasks.regress.data.splits import RegressData
from parfocal.tasks.regress.metrics import RegressionScoring, target_table
from parfocal.tasks.regress.model import RegressorMetadata


class RegressEvaluator(Evaluator[RegressRecipe]):
    output = "values"

    @property
    def metadata(self) -> RegressorMetadata:
        return cast(RegressorMetadata, self.source.metadata)

    def reader(self) -> Reader:
        return replace(cast(RegressData, self.data).reader(), expected=self.metadata.head_names)

    def matched(self, images: Dataset) -> Dataset:
        return valued(images).in_order_of(self.metadata.head_names, self.source.name)

    def score(self, runner: Runner, images: Dataset, title: str) -> Scores:
        indices, values = indexed_features(runner, images, title)
        scoring = RegressionScoring(self.metadata.targets, self.recipe.regress)
        return scoring(values, torch.from_numpy(valued(images).values)[indices], indices)

    def table(self, scores: Scores) -> Sequence[Sequence[str]]:
        return target_table(scores.details["per_target"])
