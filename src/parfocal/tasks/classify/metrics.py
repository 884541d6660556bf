"""Scoring a classifier from a few numbers for each image, gathered over batches and processes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from parfocal.core.contracts import Images, Outcomes, Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.metrics import Metric, Metrics

METRICS = {
    r"top(\d+)": Metric("Top-{} accuracy"),
    "top1": Metric("Accuracy"),
    "mean_recall": Metric("Mean recall", over_classes=True),
    "map": Metric("Mean average precision", over_classes=True),
    "mean_f1": Metric("Mean F1", over_classes=True),
    "micro_f1": Metric("Micro F1"),
}


def trivial_top_k(top_k: Iterable[int], classes: int) -> Metrics:
    """Such as top-5 of five classes."""
    return {f"top{k}": Metric(f"Top-{k} accuracy", is_trivial=True) for k in top_k if k >= classes > 1}


def label_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before the true one. Ties go to the lower class, as in `argmax`; NaN is always wrong."""
    true = logits.gather(1, labels[:, None])
    is_lower = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    ranks = ((logits > true) | ((logits == true) & is_lower)).sum(1)
    return ranks.masked_fill(logits.isnan().any(1), torch.iinfo(torch.int32).max)


def metric_names(top_k: Iterable[int]) -> dict[str, int]:
    return {f"top{k}": k for k in sorted({1, *top_k})}


@dataclass(frozen=True)
class ClassifierScoring:
    classes: Sequence[str]
    top_k: Sequence[int]
    activation: str

    def __call__(self, runner: Runner, images: Images, title: str) -> Scores:
        own = [self._rows(logits, batch.labels, batch.indices) for logits, batch in runner.outputs(images, title)]
        if not (parts := [part for theirs in runner.gather([torch.cat(own)] if own else []) for part in theirs]):
            raise BadInputError(f"None of the {len(images):,} images to evaluate could be read.")
        rows = torch.cat(parts)
        return self._scores(rows[rows[:, 0].argsort()])

    def of_logits(self, logits: Tensor, truth: Tensor, indices: Tensor) -> Scores:
        """`truth` is (images, classes), with a flag for each label."""
        return self._scores(self._rows(logits, truth.byte().argmax(1), indices))

    def _rows(self, logits: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        """For each image: its index, label, prediction, the rank of its label, and its loss."""
        predicted = logits.argmax(1).masked_fill(logits.isnan().any(1), -1)
        columns = indices, labels, predicted, label_ranks(logits, labels), self._plain_loss(logits.double(), labels)
        return torch.stack([column.double() for column in columns], 1)

    def _plain_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Without smoothing or weights, so that it means the same for every model."""
        if self.activation == "softmax":
            return functional.cross_entropy(logits, labels, reduction="none")
        targets = functional.one_hot(labels, logits.shape[1]).double()
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def _scores(self, rows: Tensor) -> Scores:
        if not (samples := len(rows)):
            raise BadInputError("There is no image to score.")
        indices, labels, predictions, ranks = rows[:, :4].long().T
        confusion = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
        actual: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (label, prediction), count in confusion.items():
            actual[label] += count
            predicted[prediction] += count
        per_class = {
            self.classes[label]: {
                "samples": actual[label],
                "recall": confusion[label, label] / actual[label],
                "precision": confusion[label, label] / predicted[label] if predicted[label] else 0.0,
                "f1": 2 * confusion[label, label] / (actual[label] + predicted[label]),
            }
            for label in sorted(actual)
        }
        metrics = {name: int((ranks < k).sum()) / samples for name, k in metric_names(self.top_k).items()}
        metrics["mean_recall"] = sum(figures["recall"] for figures in per_class.values()) / len(per_class)
        outcomes = Outcomes(indices, lambda flags: self._scores(rows[flags]), (ranks == 0).double())
        return Scores(metrics, samples, float(rows[:, 4].mean()), {"per_class": per_class}, outcomes)
