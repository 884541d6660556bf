"""The recognition task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from parfocal.config.sections.fields import decided
from parfocal.core.contracts import TRAINED, Batch, ClassCenters, Images, Loss, Runner, Scores, Task
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.inference.features import all_features
from parfocal.models.heads import without_module
from parfocal.models.layers.embedding import unit_length
from parfocal.models.norm_statistics import measuring_norm_inputs, rebase_norms
from parfocal.tasks.common.ema import averaged_weights
from parfocal.tasks.recognize.centers import initial_centers, sampled_classes
from parfocal.tasks.recognize.config import RecognizeRecipe
from parfocal.tasks.recognize.initialization import fitted_embedding, identity_means, turned_toward, whole_identities
from parfocal.tasks.recognize.margin import with_margin
from parfocal.tasks.recognize.metrics import PairScoring
from parfocal.tasks.recognize.model import EMBEDDING_LAYER


class MarginSoftmax(Task):
    def __init__(
        self, recipe: RecognizeRecipe, network: nn.Module, preprocessing: Preprocessing, train: Dataset
    ) -> None:
        self._recipe, self._train, classes = recipe, train, len(train.classes)
        settings, width = recipe.recognize, decided(recipe.recognize.embedding_size)
        self._shape, self._normalize = preprocessing.shape, Normalizer(preprocessing)
        self._scoring = PairScoring(settings.verification.far, decided(settings.verification.flip_test))
        self.network, self.metric = network, recipe.evaluate.metric
        self.ema_models = averaged_weights(recipe.ema)
        self.candidates = (TRAINED, *self.ema_models)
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

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        settings, centers = self._recipe.recognize, self.centers
        if not settings.fit_embedding or centers is None:
            return False
        sample = whole_identities(self._train, settings.fit_samples, self._recipe.seed)
        with without_module(self.network, EMBEDDING_LAYER) as layer, measuring_norm_inputs(self.network) as moments:
            runner = runner_for(self.network)
            features, labels = all_features(runner, sample, "fitting the embedding")
        rebase_norms(self.network, runner.gather(moments))
        # One process's answer for all, as hosts may round differently.
        layer.load_state_dict(runner.gather(fitted_embedding(layer, features, labels))[0], strict=False)
        with torch.no_grad():
            means = identity_means(unit_length(layer.cpu().eval()(features)), labels)
        self.centers = replace(
            centers, initial=lambda classes: turned_toward(centers.initial(classes), classes, *means)
        )
        return True
