"""Classification in which an image has any number of labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.core.contracts import Batch, Images, Loss, Outcomes, Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.inference.features import indexed_features
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.task import Classification
from parfocal.training.setup.known_features import KnownFeatures


def average_precision(scores: Tensor, is_true: Tensor) -> float:
    """The mean over the true images of the precision at their score. Ties enter together, and NaN comes last."""
    scores, order = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).sort(descending=True)
    taken = scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = is_true[order].cumsum(0)[taken - 1].double()
    return float((hits.diff(prepend=hits.new_zeros(1)) * hits / taken).sum() / hits[-1])


@dataclass(frozen=True)
class MultiLabelScoring:
    """A label counts as predicted if its score is above one half."""

    classes: Sequence[str]

    def __call__(self, runner: Runner, images: Images, title: str) -> Scores:
        assert isinstance(images, Dataset)
        indices, logits = indexed_features(runner, images, title)
        truth = torch.from_numpy(images.all_labels().subset(indices.numpy()).flags(len(self.classes)))
        if not truth.any():
            raise BadInputError(f"None of the images of {images.origin} that are scored has a label. Score more.")
        return self.of_logits(logits, truth, indices)

    def of_logits(self, logits: Tensor, truth: Tensor, indices: Tensor) -> Scores:
        """`truth` is (images, classes), with a flag for each label."""
        per_class, loss, all_hits, all_labels = {}, 0.0, 0, 0
        for name, scores, is_true in zip(self.classes, logits.T, truth.T, strict=True):
            actual, predicted, hits = (int(flags.sum()) for flags in (is_true, scores > 0, is_true & (scores > 0)))
            loss += float(functional.binary_cross_entropy_with_logits(scores.double(), is_true.double()))
            all_hits, all_labels = all_hits + hits, all_labels + actual + predicted
            if actual:
                per_class[name] = {
                    "samples": actual,
                    "average_precision": average_precision(scores, is_true),
                    "recall": hits / actual,
                    "precision": hits / predicted if predicted else 0.0,
                    "f1": 2 * hits / (actual + predicted),
                }
        if not per_class:
            raise BadInputError("There is no label to score.")
        metrics = {
            metric: sum(figures[figure] for figures in per_class.values()) / len(per_class)
            for metric, figure in (("map", "average_precision"), ("mean_f1", "f1"))
        }
        correctness = ((logits > 0) == truth).double().mean(1)
        outcomes = Outcomes(
            indices, lambda flags: self.of_logits(logits[flags], truth[flags], indices[flags]), correctness
        )
        metrics["micro_f1"] = 2 * all_hits / all_labels
        return Scores(metrics, len(indices), loss, {"per_class": per_class}, outcomes)


class MultiLabelClassification(Classification):
    """An image's target is its index, by which its classes are looked up: flags for all would not fit in memory."""

    def __init__(
        self,
        recipe: ClassifyRecipe,
        network: nn.Module,
        train: Dataset,
        preprocessing: Preprocessing,
        known: KnownFeatures | None = None,
        soft_labels: Tensor | None = None,
    ) -> None:
        super().__init__(recipe, network, train, preprocessing, known, soft_labels)
        sets, self.train_targets = train.all_labels(), torch.arange(len(train)) if soft_labels is None else soft_labels
        self._most_labels = int(sets.sizes.max())
        # One more member, so that there is something to read past the last image's.
        self._sets = torch.from_numpy(sets.offsets), torch.from_numpy(np.append(sets.members, 0))

    def loss(self, outputs: Sequence[Tensor], batch: Batch, rows: range) -> Loss:
        (logits,) = outputs
        targets = [self._flags(indices, logits) * share for indices, share in self._shares(batch, rows)]
        return Loss(self._loss(logits, torch.stack(targets).sum(0)).sum())

    def _scoring(self) -> MultiLabelScoring:
        return MultiLabelScoring(self._train.classes)

    def _known_metrics(self) -> list[str]:
        return ["map", "mean_f1", "micro_f1"]

    def _flags(self, indices: Tensor, logits: Tensor) -> Tensor:
        """Like `logits`, with a 1 for each label. All shapes are known beforehand, so nothing waits for the device."""
        if self._soft_labels is not None:
            return indices.to(logits.dtype)
        offsets, members = self._sets = self._sets[0].to(logits.device), self._sets[1].to(logits.device)
        places = offsets[indices, None] + torch.arange(self._most_labels, device=logits.device)
        is_own = places < offsets[indices + 1, None]
        return torch.zeros_like(logits).scatter_add_(1, members[places * is_own], is_own.to(logits.dtype))
