"""The recognition task."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from parfocal.core.contracts import TRAINED, Batch, ClassCenters, Images, Loss, Runner, Scores, Task
from parfocal.data.preprocessing import Normalizer, Preprocessing
from parfocal.recipe.fields import decided
from parfocal.recipe.schema import Recipe
from parfocal.tasks.averaging import averaged_weights
from parfocal.tasks.recognize.centers import initial_centers, sampled_classes
from parfocal.tasks.recognize.margin import with_margin
from parfocal.tasks.recognize.scoring import PairScoring


class MarginSoftmax(Task):
    def __init__(self, recipe: Recipe, network: nn.Module, preprocessing: Preprocessing, classes: int) -> None:
        settings, width = recipe.recognize, decided(recipe.recognize.embedding_size)
        self._shape, self._normalize = preprocessing.shape, Normalizer(preprocessing)
        self._scoring = PairScoring(settings.verification.far, decided(settings.verification.flip_test))
        self.network, self.metric = network, recipe.evaluate.metric
        self.followers = averaged_weights(recipe.ema)
        self.candidates = (TRAINED, *self.followers)
        self.centers = ClassCenters(
            classes,
            width,
            settings.scale,
            margin=partial(with_margin, settings.margin),
            initial=partial(initial_centers, recipe.seed, width),
            sample=partial(sampled_classes, recipe.seed, classes, settings.sample_ratio),
            sample_ratio=settings.sample_ratio,
            dense_update=settings.dense_update,
            clipped=settings.clip_centers,
        )

    def example_inputs(self, samples: int) -> Sequence[Tensor]:
        return (torch.zeros(samples, *self._shape),)

    def inputs(self, batch: Batch, rows: range) -> Sequence[Tensor]:
        return (self._normalize(batch.images[0][batch.local(rows)]),)

    def loss(self, outputs: Sequence[Tensor], batch: Batch, rows: range) -> Loss:
        _, losses, is_nearest = outputs
        return Loss(losses.sum(), {"top1": is_nearest.sum()})

    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        return self._scoring(runner, images, title)
