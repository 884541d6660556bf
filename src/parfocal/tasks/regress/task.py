"""The regression task."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from parfocal.core.contracts import TRAINED, Batch, Images, Loss, Runner, Scores, Task
from parfocal.data.dataset import Indices
from parfocal.data.splits.hold_out import folds
from parfocal.data.splits.sampling import stratified_sample
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.inference.features import completed_features, indexed_features
from parfocal.models.freeze import batch_norms
from parfocal.models.heads import Embeddings
from parfocal.models.norm_statistics import measuring_norm_inputs, rebase_norms
from parfocal.tasks.common.ema import averaged_weights
from parfocal.tasks.common.head_network import has_bias, set_head
from parfocal.tasks.common.linear_head import MOST_FOR_FOLDS
from parfocal.tasks.regress.config import RegressRecipe
from parfocal.tasks.regress.data.reader import ValuedImages, valued
from parfocal.tasks.regress.losses import masked_loss
from parfocal.tasks.regress.metrics import RegressionScoring
from parfocal.tasks.regress.model import RegressorMetadata
from parfocal.tasks.regress.ridge import RidgeHead
from parfocal.training.setup.known_features import KnownFeatures

_FOLDS_FOR_PENALTY, _FOLDS = 5, 10


class Regression(Task):
    def __init__(
        self,
        recipe: RegressRecipe,
        network: nn.Module,
        train: ValuedImages,
        metadata: RegressorMetadata,
        known: KnownFeatures | None = None,
    ) -> None:
        self._recipe, self._train, self._width = recipe, train, len(metadata.targets)
        self._shape, self._normalize = metadata.preprocessing.shape, Normalizer(metadata.preprocessing)
        self._offset, self._scale = metadata.offset_and_scale()
        self._scoring = RegressionScoring(metadata.targets, recipe.regress)
        self._for_folds: tuple[Tensor, ValuedImages] | None = None
        self._fitted_on: tuple[Images, Tensor] | None = None
        self._known = known

        self.network, self.metric = network, recipe.evaluate.metric
        self.train_targets = self._scaled(train).float()
        self.ema_models = averaged_weights(recipe.ema)
        self.candidates = (TRAINED, *self.ema_models)
        self.repeats_inputs = recipe.augment.only_flips

    def example_inputs(self, samples: int) -> Sequence[Tensor]:
        return (torch.zeros(samples, *self._shape),)

    def inputs(self, batch: Batch, rows: range) -> Sequence[Tensor]:
        return (self._normalize(batch.images[0][batch.local(rows)]),)

    def loss(self, outputs: Sequence[Tensor], batch: Batch, rows: range) -> Loss:
        total, count = masked_loss(outputs[0], batch.labels[batch.local(rows)], self._recipe.regress)
        return Loss(total, count=count)

    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        assert isinstance(images, ValuedImages)
        indices, outputs = indexed_features(runner, images, title)
        return self._scoring(outputs * self._scale + self._offset, torch.from_numpy(images.values)[indices], indices)

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        recipe = self._recipe
        if not recipe.regress.fit_head:
            return False
        runner = runner_for(Embeddings(self.network, self._width))
        sample = stratified_sample(self._train, recipe.regress.fit_head_samples, recipe.seed)
        # With no step to follow, there is nothing to prepare the norms for.
        rebases = recipe.train.steps != 0 and batch_norms(self.network)
        with measuring_norm_inputs(self.network if rebases else nn.Identity()) as moments:
            features, images = _embedded(
                runner, valued(sample), "fitting the last layer", None if rebases else self._known
            )
        ridge = self._ridge(features, self._scaled(images), images.group_numbers(), _FOLDS_FOR_PENALTY)
        # One process's answer for all, as hosts may round differently.
        weight, bias = runner.gather(ridge.fit())[0]
        rebase_norms(self.network, runner.gather(moments))
        set_head(self.network, weight, bias)
        self._fitted_on = images, features
        self._for_folds = (features, images) if len(self._train) <= MOST_FOR_FOLDS else None
        return True

    def cross_validate(
        self, runner_for: Callable[[nn.Module], Runner], held_out: Images | None
    ) -> tuple[Scores, Tensor] | None:
        found, self._for_folds = self._for_folds, None
        if found is None:
            return None
        runner, (features, images) = runner_for(Embeddings(self.network, self._width)), found
        scaled, groups = self._scaled(images), images.group_numbers()
        if isinstance(held_out, ValuedImages):
            more, images = _embedded(runner, held_out, "cross-validating")
            features, scaled = torch.cat([features, more]), torch.cat([scaled, self._scaled(images)])
            groups = np.append(groups, images.group_numbers() + groups.max() + 1)
        ridge = self._ridge(features, scaled, groups, _FOLDS)
        outputs, indices = runner.gather(ridge.cross_validate())[0], (ridge.folds >= 0).nonzero().flatten()
        if not len(indices):
            return None
        values, truth = (part[indices] * self._scale + self._offset for part in (outputs, scaled))
        return self._scoring(values, truth, indices), torch.from_numpy(groups)

    def head_features(self) -> tuple[Images, Tensor] | None:
        found, self._fitted_on = self._fitted_on, None
        return found

    def _scaled(self, images: ValuedImages) -> Tensor:
        return (torch.from_numpy(images.values) - self._offset) / self._scale

    def _ridge(self, features: Tensor, scaled: Tensor, groups: Indices, count: int) -> RidgeHead:
        # Groups are dealt out in the order of their values, so that each fold spans them.
        order, nothing = scaled.nan_to_num().sum(1).numpy(), np.zeros(len(groups), np.int64)
        fold_of = torch.from_numpy(folds(nothing, groups, order, count, nothing > 0))
        return RidgeHead(features, scaled, fold_of, self._recipe.regress, has_bias(self.network, self._width))


def _embedded(
    runner: Runner, images: ValuedImages, title: str, known: KnownFeatures | None = None
) -> tuple[Tensor, ValuedImages]:
    indices, features = completed_features(runner, images, title, known)
    return features, images.subset(indices.numpy())
