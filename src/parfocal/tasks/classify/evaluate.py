"""Scoring a finished classifier. Labels are matched to its classes by name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parfocal.core.contracts import Runner, Scores
from parfocal.core.metrics import Metrics
from parfocal.data.dataset import Dataset
from parfocal.inference.evaluator import Evaluator
from parfocal.tasks.classify.calibration import matching_temperature, pooled_temperature
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.data import named_as
from parfocal.tasks.classify.metrics import METRICS, ClassifierScoring, trivial_top_k
from parfocal.tasks.classify.multi_label import MultiLabelScoring
from parfocal.training.runs.record import RunRecord

_MOST_CLASSES_SHOWN = 30


class ClassifyEvaluator(Evaluator[ClassifyRecipe]):
    output = "logits"

    @property
    def metrics(self) -> Metrics:
        return {**METRICS, **trivial_top_k(self.recipe.evaluate.top_k, len(self.source.metadata.classes))}

    def matched(self, images: Dataset) -> Dataset:
        namings = [self.source.metadata.classes, *self.source.other_class_names]
        images = named_as(namings[0], images)
        return images.relabelled(max(namings, key=lambda names: len({*names} & {*images.classes})), self.source.name)

    def score(self, runner: Runner, images: Dataset, title: str) -> Scores:
        metadata = self.source.metadata
        if self.recipe.data.multi_label is True or images.label_sets:
            return MultiLabelScoring(metadata.classes)(runner, images, title)
        scoring = ClassifierScoring(metadata.classes, self.recipe.evaluate.top_k, metadata.activation)
        return scoring(runner, images, title)

    def temperature(self, outputs: Tensor, images: Dataset, record: RunRecord) -> float | None:
        assert record.model is not None
        truth, activation = (
            torch.from_numpy(images.all_labels().flags(len(images.classes))),
            self.source.metadata.activation,
        )
        own = matching_temperature(outputs, truth, activation, record.estimate) if len(images) else None
        return pooled_temperature(own, len(images), record.head.get("temperature"), is_tuned=record.model.step > 0)

    def table(self, scores: Scores) -> Sequence[Sequence[str]]:
        classes, title = list(scores.details["per_class"].items()), "class"
        names = [name for name in ("average_precision", "recall", "precision") if name in classes[0][1]]
        if len(classes) > _MOST_CLASSES_SHOWN:
            classes = sorted(classes, key=lambda entry: entry[1][names[0]])[:_MOST_CLASSES_SHOWN]
            title = f"the {len(classes)} weakest classes"
        rows = [(name, f"{one['samples']:,.0f}", *(f"{one[key]:.1%}" for key in names)) for name, one in classes]
        return [(title, "images", *(name.replace("_", " ") for name in names)), *rows]
