"""Asking the training images a question before the run starts: a bounded sample, and a cross-validated linear probe."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from parfocal.core.metrics import Metric
from parfocal.core.progress import Progress
from parfocal.core.seeding import numpy_random
from parfocal.data.batches import EvaluationBatches, Transform
from parfocal.data.dataset import Dataset, Floats, Indices, Mask
from parfocal.data.loader import Loader
from parfocal.data.splits.sampling import rank_within_class
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.training.setup.request import BuildRequest

SAMPLES = 256
MOST_CLASSES = 200
BEYOND_CHANCE = 2.33
"""Standard errors, which chance exceeds once in a hundred times."""
_FEWEST_PER_CLASS = 10
_BATCH = 16
_FOLDS = 10
_PENALTY = 1.0
"""Of the ridge regression, on features whose mean squared length is 1."""


@dataclass(frozen=True)
class Sample:
    images: Dataset
    classes: Indices
    """Those that it was drawn from."""

    @classmethod
    def of(cls, images: Dataset, seed: int, size: int = SAMPLES, most_classes: int = MOST_CLASSES) -> "Sample":
        """About `size` images, and of each class as many, so that a rare one has its say."""
        present = np.flatnonzero(images.class_counts())
        classes = np.sort(numpy_random(seed, "probe classes").permutation(present)[:most_classes])
        images = images.subset(np.flatnonzero(np.isin(images.labels, classes)))
        share = max(_FEWEST_PER_CLASS, size // max(1, len(classes)))
        return cls(images.subset(np.flatnonzero(rank_within_class(images.labels, seed, "probe") < share)), classes)

    def subset(self, indices: Indices) -> "Sample":
        return Sample(self.images.subset(indices), self.classes)

    @property
    def truth(self) -> Mask:
        """(images, classes)."""
        sets = self.images.all_labels()
        truth, is_drawn = np.zeros((len(sets), len(self.classes)), bool), np.isin(sets.members, self.classes)
        truth[sets.owners[is_drawn], self.classes.searchsorted(sets.members[is_drawn])] = True
        return truth

    def outputs(
        self, forward: Callable[[Tensor], Tensor], transform: Transform, request: BuildRequest[Any], title: str
    ) -> tuple["Sample", Tensor]:
        """The readable images, and their outputs as (views, images, width). This process computes them all, in fp32."""
        assert request.process_group is not None
        device, normalize = request.process_group.device, Normalizer(request.preprocessing)
        batches = EvaluationBatches(self.images, transform, range(len(self.images)), _BATCH)
        loaded = Loader.for_device(request.recipe.data.workers, device).load(batches, range(len(batches)))
        indices, outputs = list[int](), list[Tensor]()
        with torch.no_grad(), closing(loaded), Progress(title, len(self.images)) as progress:
            for batch in filter(len, loaded):
                indices += batch.indices.tolist()
                outputs.append(torch.stack([forward(normalize(view.to(device))).cpu() for view in batch.images]))
                progress.advance(len(batch))
        readable = self.subset(np.array(indices, np.int64))
        return readable, torch.cat(outputs, 1).double().nan_to_num(0, 0, 0) if outputs else torch.empty(0)

    def held_out_scores(
        self, features: Tensor, targets: npt.NDArray[Any], seed: int, penalty: float = _PENALTY, fitted: int = 1
    ) -> Floats:
        """(views, images, targets), by ridge fits on the first `fitted` views. None sees the group it scores."""
        features = features - features[0].mean(0)
        features /= features[0].square().sum(1).mean().sqrt().clamp_min(1e-12)
        if features.shape[2] < fitted * features.shape[1] / 2:
            return _by_covariance(features, torch.from_numpy(targets).double(), self.folds(seed), penalty, fitted)
        products = features @ features[:fitted].flatten(0, 1).T + 1  # the constant stands for the bias
        gram, folds = products[:fitted].flatten(0, 1), torch.from_numpy(self.folds(seed))
        inverse = torch.linalg.inv(gram + fitted * penalty * torch.eye(len(gram)))
        weights = inverse @ torch.from_numpy(targets).double().repeat(fitted, 1)
        scores = weights.new_empty(len(features), *targets.shape)
        for fold in folds.unique():
            held = (scored := folds == fold).repeat(fitted)
            # The fit without these images follows from the fit with them.
            without = weights - inverse[:, held] @ torch.linalg.solve(inverse[held][:, held], weights[held])
            scores[:, scored] = products[:, scored] @ without
        return np.asarray(scores.numpy())

    def scores_under_changes(
        self, features: Tensor, targets: npt.NDArray[Any], questions: Sequence[str], seed: int
    ) -> list[Floats]:
        """Of the whole images, then of each changed view, by a probe that has learned from that view too.

        So has a network that is trained with the change. Any probe would stumble over a view that is merely new to it.
        """
        unprepared = self.held_out_scores(features, targets, seed)
        return [unprepared[0]] + [
            unprepared[view]
            if question == "own frame"
            else self.held_out_scores(features[[0, view]], targets, seed, fitted=2)[1]
            for view, question in enumerate(questions, 1)
        ]

    def folds(self, seed: int) -> Indices:
        _, first, group = np.unique(self.images.group_numbers(), return_index=True, return_inverse=True)
        return rank_within_class(self.images.labels[first], seed, "probe folds")[group] % _FOLDS


class Probe(Protocol):
    """A task's cross-validated linear head."""

    @property
    def metric(self) -> Metric: ...

    def __call__(self, sample: Sample, features: Tensor, seed: int) -> tuple[Floats, float]:
        """Each image's error, where guessing gives up to about 1, and the metric to show."""


def _by_covariance(features: Tensor, targets: Tensor, folds: Indices, penalty: float, fitted: int) -> Floats:
    """The same fits, which cost less this way where there are far more images than features."""
    rows = functional.pad(features, (0, 1), value=1)

    def moments(chosen: Any) -> tuple[Tensor, Tensor]:
        own = rows[:fitted, chosen]
        return own.flatten(0, 1).T @ own.flatten(0, 1), own.sum(0).T @ targets[chosen]

    gram, cross = moments(slice(None))
    gram.diagonal().add_(fitted * penalty)
    scores = targets.new_empty(len(features), *targets.shape)
    for fold in np.unique(folds):
        own_gram, own_cross = moments(held := torch.from_numpy(folds == fold))
        scores[:, held] = rows[:, held] @ torch.linalg.solve(gram - own_gram, cross - own_cross)
    return np.asarray(scores.numpy())
