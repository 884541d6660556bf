"""Scoring a classifier from counts that add up over batches and processes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from parfocal.core.contracts import Images, Runner, Scores
from parfocal.core.errors import BadInputError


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
        sums: Counter[str] = Counter()
        confusion: Counter[tuple[int, int]] = Counter()
        for logits, batch in runner.outputs(images, title):
            ranks = label_ranks(logits, batch.labels)
            sums.update({name: int((ranks < k).sum()) for name, k in metric_names(self.top_k).items()})
            sums.update({"loss": self._plain_loss(logits.double(), batch.labels)})
            predicted = logits.argmax(1).masked_fill(logits.isnan().any(1), -1)
            confusion.update(zip(batch.labels.tolist(), predicted.tolist(), strict=True))
        total_sums: Counter[str] = Counter()
        total_confusion: Counter[tuple[int, int]] = Counter()
        for their_sums, their_confusion in runner.gather((sums, confusion)):
            total_sums.update(their_sums)
            total_confusion.update(their_confusion)
        return self._scores(total_sums, total_confusion, len(images))

    def _plain_loss(self, logits: Tensor, labels: Tensor) -> float:
        """Without smoothing or weights, so that it means the same for every model."""
        if self.activation == "softmax":
            return float(functional.cross_entropy(logits, labels, reduction="sum"))
        targets = functional.one_hot(labels, logits.shape[1]).double()
        return float(functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum"))

    def _scores(self, sums: Counter[str], confusion: Counter[tuple[int, int]], offered: int) -> Scores:
        if not (samples := confusion.total()):
            raise BadInputError(f"None of the {offered:,} images to evaluate could be read.")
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
        metrics = {name: sums[name] / samples for name in metric_names(self.top_k)}
        metrics["mean_recall"] = sum(figures["recall"] for figures in per_class.values()) / len(per_class)
        return Scores(metrics, samples, sums["loss"] / samples, {"per_class": per_class})
