"""Scoring a recognition model on identities that it never saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parfocal.core.contracts import Images, Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.core.metrics import Metric
from parfocal.inference.features import unit_embeddings
from parfocal.tasks.recognize.data.pairs import PairedImages
from parfocal.tasks.recognize.verification import Roc, best_cosine, fold_accuracies, is_sorted

METRICS = {
    "verification_accuracy": Metric("Verification accuracy"),
    "tar_at_far_(.+)": Metric("TAR at FAR {}"),
    "rank1": Metric("Rank-1 identification"),
}
_COSINES_AT_ONCE = 1 << 22
_MOST_PROBES = 20_000


def verification_metrics(images: PairedImages, false_accept_rates: Sequence[float]) -> list[str]:
    """The metrics that this set is large enough for."""
    has_identities = len(images.classes) > 1
    return ["verification_accuracy", *_rates(images, false_accept_rates), *["rank1"] * has_identities]


def note_sorted_pairs(images: PairedImages) -> None:
    if is_sorted(images.same):
        log.info(f"The pairs of {images.origin} are sorted by kind, so their folds are stratified, not consecutive.")


@dataclass(frozen=True)
class PairScoring:
    false_accept_rates: Sequence[float]
    flip_test: bool

    def __call__(self, runner: Runner, images: Images, title: str) -> Scores:
        assert isinstance(images, PairedImages)
        indices, embeddings = unit_embeddings(runner, images, title, flip_test=self.flip_test)
        is_whole = np.isin(images.pairs, indices.numpy()).all(1)
        first, second = np.searchsorted(indices.numpy(), images.pairs[is_whole]).T
        same = images.same[is_whole]
        if same.all() or not same.any():
            raise BadInputError(f"Too few images of {images.origin} could be read to leave both kinds of pair.")
        # A diverged network's pairs are as far apart as can be.
        distances = (embeddings[first] - embeddings[second]).double().square().sum(1).nan_to_num(4).numpy()
        accuracies, roc = fold_accuracies(distances, same), Roc.of(distances, same)
        metrics = {"verification_accuracy": float(accuracies.mean())}
        metrics |= {name: roc.true_accept_rate(far) for name, far in _rates(images, self.false_accept_rates).items()}
        if len(images.classes) > 1:
            metrics["rank1"] = rank1(embeddings, torch.from_numpy(images.labels)[indices])
        details = {"pairs": len(same), "deviation": float(accuracies.std()), "threshold": best_cosine(distances, same)}
        return Scores(metrics, len(indices), details=details | {"roc": roc.points()})


def rank1(embeddings: Tensor, labels: Tensor) -> float:
    """Of the images whose identity has another, the share whose nearest other image is of that identity."""
    _, identity, counts = labels.unique(return_inverse=True, return_counts=True)
    probes, right = (counts[identity] > 1).nonzero().flatten(), 0
    probes = probes[:: max(1, -(-len(probes) // _MOST_PROBES))]
    # Early in training all cosines may round to 1. Distances order unit vectors alike, and keep their digits.
    spread = embeddings - embeddings.nanmean(0)
    half_squares = spread.square().sum(1) / 2
    for rows in probes.split(max(1, _COSINES_AT_ONCE // len(embeddings))):
        nearness = spread[rows] @ spread.T - half_squares
        best, nearest = nearness.scatter_(1, rows[:, None], -torch.inf).max(1)
        right += int(((labels[nearest] == labels[rows]) & best.isfinite()).sum())
    return right / max(1, len(probes))


def _rates(images: PairedImages, false_accept_rates: Sequence[float]) -> dict[str, float]:
    impostors = np.count_nonzero(~images.same)
    return {f"tar_at_far_{far:g}": far for far in false_accept_rates if far * impostors + 1e-9 >= 1}
