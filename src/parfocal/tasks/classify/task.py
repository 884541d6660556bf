"""The classification task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from parfocal.config.sections.fields import decided
from parfocal.core.contracts import TRAINED, Batch, Images, Loss, Runner, Scores, Task
from parfocal.core.errors import BadInputError, suggestion
from parfocal.data.dataset import Dataset
from parfocal.data.splits.sampling import stratified_sample
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.freeze import batch_norms
from parfocal.models.heads import Embeddings
from parfocal.models.norm_statistics import measuring_norm_inputs, rebase_norms
from parfocal.tasks.classify.calibration import matching_temperature
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.losses import ClassificationLoss
from parfocal.tasks.classify.metrics import ClassifierScoring, metric_names, trivial_top_k
from parfocal.tasks.classify.mixup import Mixer
from parfocal.tasks.common.ema import averaged_weights
from parfocal.tasks.common.head_network import has_bias, set_head
from parfocal.tasks.common.linear_head import MOST_FOR_FOLDS, Embedded, fit_linear_head, out_of_fold_logits
from parfocal.training.setup.known_features import KnownFeatures


def activation_of(recipe: ClassifyRecipe) -> str:
    is_binary = recipe.data.multi_label is True or all(
        term.name in ("sigmoid", "focal") for term in recipe.classify.loss
    )
    return "sigmoid" if is_binary else "softmax"


class _Scoring(Protocol):
    def __call__(self, runner: Runner, images: Images, title: str) -> Scores: ...
    def of_logits(self, logits: Tensor, truth: Tensor, indices: Tensor) -> Scores: ...


class Classification(Task):
    def __init__(
        self,
        recipe: ClassifyRecipe,
        network: nn.Module,
        train: Dataset,
        preprocessing: Preprocessing,
        known: KnownFeatures | None = None,
        soft_labels: Tensor | None = None,
    ) -> None:
        """`soft_labels` has each class's probability for each image, in the place of its own label."""
        self._recipe, self._train, self._shape = recipe, train, preprocessing.shape
        self._normalize = Normalizer(preprocessing)
        self._loss = ClassificationLoss(
            recipe.classify, train.classes, train.class_counts(), multi_label=recipe.data.multi_label is True
        )
        group: int = recipe.augment.mix_group or decided(recipe.train.norm_batch)
        if recipe.train.batch % group:
            raise BadInputError(f"augment.mix_group ({group}) must divide train.batch_size ({recipe.train.batch}).")
        self._mixer = Mixer(recipe.augment, recipe.seed, recipe.train.batch, group, preprocessing.size)
        self._for_folds: Embedded | None = None
        self._fitted_on: tuple[Images, Tensor] | None = None
        self._known, self._soft_labels, self.train_targets = known, soft_labels, soft_labels

        self.network = network
        self.ema_models = averaged_weights(recipe.ema)
        self.candidates = (TRAINED, *self.ema_models)
        self.sample_group = group if self._mixer.is_on else 1
        self.repeats_inputs = recipe.augment.only_flips
        self.metric, self.metric_info = recipe.evaluate.metric, trivial_top_k(recipe.evaluate.top_k, len(train.classes))
        if self.metric not in (names := self._known_metrics()):
            raise BadInputError(f"evaluate.metric should be one of {', '.join(names)}.{suggestion(self.metric, names)}")

    def example_inputs(self, samples: int) -> Sequence[Tensor]:
        return (torch.zeros(samples, *self._shape),)

    def inputs(self, batch: Batch, rows: range) -> Sequence[Tensor]:
        images = self._normalize(batch.images[0][batch.local(rows)])
        if mix := self._mixer.plan(batch.step):
            images = mix.images(images, self._normalize(batch.images[0][mix.partner_rows(batch, rows)]))
        return (images,)

    def loss(self, outputs: Sequence[Tensor], batch: Batch, rows: range) -> Loss:
        (logits,) = outputs
        shares, targets = self._shares(batch, rows), torch.zeros_like(logits)
        names = metric_names(self._recipe.evaluate.top_k)
        leading = logits.detach().topk(min(max(names.values()), logits.shape[1])).indices
        for labels, share in shares:
            if self._soft_labels is None:
                targets.scatter_(1, labels[:, None], share, reduce="add")
            else:
                targets.add_(labels, alpha=share)
        # A mixed image counts for each of its labels by that label's share.
        within = targets.gather(1, leading).sum(0).cumsum(0)
        return Loss(self._loss(logits, targets).sum(), {name: within[:k][-1] for name, k in names.items()})

    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        return self._scoring()(runner, images, title)

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        settings, classes = self._recipe.classify, len(self._train.classes)
        if not settings.fit_head:
            return False
        runner = runner_for(Embeddings(self.network, classes))
        # With no step to follow, there is nothing to prepare the norms for.
        rebases = settings.rebase_norms and self._recipe.train.steps != 0
        with measuring_norm_inputs(self.network if rebases else nn.Identity()) as moments:
            embedded = self._embedded(
                runner, "fitting the last layer", None if rebases and batch_norms(self.network) else self._known
            )
        weight, bias = self._fit(embedded, runner, with_bias=has_bias(self.network, classes))
        self._for_folds = embedded if len(self._train) <= MOST_FOR_FOLDS else None
        assert embedded.indices is not None
        self._fitted_on = self._sample().subset(embedded.indices), embedded.features
        rebase_norms(self.network, runner.gather(moments))
        set_head(self.network, weight, bias)
        return True

    def cross_validate(
        self, runner_for: Callable[[nn.Module], Runner], held_out: Images | None
    ) -> tuple[Scores, Tensor] | None:
        embedded, self._for_folds, classes = self._for_folds, None, len(self._train.classes)
        if embedded is None:
            return None
        runner = runner_for(Embeddings(self.network, classes))
        if isinstance(held_out, Dataset):
            embedded = embedded.joined(Embedded.of(runner, held_out, "cross-validating"))
        with_bias = has_bias(self.network, classes)
        indices, logits = runner.gather(
            out_of_fold_logits(embedded, self._loss, self._recipe.seed, with_bias=with_bias)
        )[0]
        if not embedded.truth[indices].any():
            return None
        truth = embedded.truth[indices]
        scores = self._scoring().of_logits(logits, truth, indices)
        details = scores.details | {"temperature": matching_temperature(logits, truth, activation_of(self._recipe))}
        return replace(scores, details=details), torch.from_numpy(embedded.groups)

    def head_features(self) -> tuple[Images, Tensor] | None:
        found, self._fitted_on = self._fitted_on, None
        return found

    def fitted_head(self, runner: Runner, title: str) -> tuple[Tensor, Tensor]:
        """The weight and bias that turn the runner's outputs into this task's classes."""
        return self._fit(self._embedded(runner, title), runner, with_bias=True)

    def _embedded(self, runner: Runner, title: str, known: KnownFeatures | None = None) -> Embedded:
        embedded = Embedded.of(runner, sample := self._sample(), title, known)
        if self._soft_labels is None:
            return embedded
        return replace(embedded, truth=self._soft_labels[sample.rows[embedded.indices]])

    def _sample(self) -> Dataset:
        return stratified_sample(self._train, self._recipe.classify.fit_head_samples, self._recipe.seed)

    def _fit(self, embedded: Embedded, runner: Runner, *, with_bias: bool) -> tuple[Tensor, Tensor]:
        # One process's answer for all, as hosts may round differently.
        return runner.gather(fit_linear_head(embedded, self._loss, self._recipe.seed, with_bias=with_bias))[0]

    def _scoring(self) -> _Scoring:
        return ClassifierScoring(self._train.classes, self._recipe.evaluate.top_k, activation_of(self._recipe))

    def _known_metrics(self) -> list[str]:
        return [*metric_names(self._recipe.evaluate.top_k), "mean_recall"]

    def _shares(self, batch: Batch, rows: range) -> list[tuple[Tensor, float]]:
        """The labels of these rows, and of those mixed into them, each with its share."""
        labels = batch.labels[batch.local(rows)]
        if mix := self._mixer.plan(batch.step):
            return [(labels, mix.own_share), (batch.labels[mix.partner_rows(batch, rows)], 1 - mix.own_share)]
        return [(labels, 1.0)]
