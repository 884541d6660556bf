"""Asking the training images a question before the run starts: a bounded sample, and a cross-validated linear probe."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from parfocal.core.progress import Progress
from parfocal.core.seeding import numpy_random
from parfocal.data.batches import EvaluationBatches, Transform
from parfocal.data.dataset import Dataset, Floats, Indices
from parfocal.data.loader import Loader
from parfocal.data.splits.sampling import rank_within_class
from parfocal.data.transforms.preprocessing import Normalizer
from parfocal.training.setup.request import BuildRequest

Flags = npt.NDArray[np.bool_]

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
    def truth(self) -> Flags:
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
        self, features: Tensor, targets: npt.NDArray[Any], seed: int, penalty: float = _PENALTY
    ) -> Floats:
        """(views, images, targets), by ridge regressions on the first view. None has seen the group that it scores."""
        features = features - features[0].mean(0)
        features /= features[0].square().sum(1).mean().sqrt().clamp_min(1e-12)
        products = features @ features[0].T + 1  # the constant stands for the bias
        inverse = torch.linalg.inv(products[0] + penalty * torch.eye(len(self.images)))
        weights = inverse @ torch.from_numpy(targets).double()
        scores, folds = weights.new_empty(len(features), *weights.shape), self.folds(seed)
        for fold in np.unique(folds):
            held = torch.from_numpy(folds == fold)
            # The fit without these images follows from the fit with them.
            without = weights - inverse[:, held] @ torch.linalg.solve(inverse[held][:, held], weights[held])
            scores[:, held] = products[:, held] @ without
        return np.asarray(scores.numpy())

    def folds(self, seed: int) -> Indices:
        _, first, group = np.unique(self.images.group_numbers(), return_index=True, return_inverse=True)
        return rank_within_class(self.images.labels[first], seed, "probe folds")[group] % _FOLDS
