"""What the builders of all tasks take and give."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import nn

from parfocal.config.durations import Clock
from parfocal.config.recipe import Recipe, Train
from parfocal.config.sections.fields import autos
from parfocal.core.contracts import Task
from parfocal.core.messages import log
from parfocal.core.metrics import Metric, Metrics, metric_named
from parfocal.core.seeding import borrowed_globals, derive_seed
from parfocal.data.batches import Transform
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import Lineage
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.task_data import task_data
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.distributed.process_group import ProcessGroup
from parfocal.models.analysis.size import count_parameters
from parfocal.models.freeze import batch_norms
from parfocal.models.metadata import ModelMetadata
from parfocal.models.weights.pretrained import Pretrained
from parfocal.models.weights.state_dict import load_weights
from parfocal.optim.optimizers import usual_decay, usual_rate
from parfocal.tasks import task_spec
from parfocal.training.runs.pseudo_labels import PseudoLabels
from parfocal.training.runs.search_record import SearchRecord
from parfocal.training.setup.known_features import KnownFeatures

if TYPE_CHECKING:
    from parfocal.training.setup.linear_probe import Probe

R = TypeVar("R", bound=Recipe)
_AFTER_CALIBRATION = 0.1
_AT_USUAL_RATE = 250_000
"""Without BatchNorm to absorb changes of scale, only so few pretrained parameters survive an optimizer's usual rate.
A step changes a layer's output in proportion to its width, so the rate falls with the root of the count."""


@dataclass(frozen=True)
class BuildRequest(Generic[R]):
    recipe: R
    """With its network, preprocessing and splits resolved."""
    preprocessing: Preprocessing
    pretrained: Pretrained | None
    download: bool
    device: torch.device | None
    trust_code: bool = False
    asked: R | None = None
    """A new run's recipe before it was resolved: what is `auto` in it may yet be decided from the training images."""
    process_group: ProcessGroup | None = None
    """The processes that decide so together. Without them nothing is measured."""
    lineage: Lineage = field(default_factory=Lineage)
    splits: Splits | None = None
    """Where they have been opened already."""
    deadline: float | None = None
    """When `train.budget` is spent, on the wall clock."""
    search: SearchRecord | None = None
    known_features: KnownFeatures | None = None
    pseudo_labels: PseudoLabels | None = None

    @property
    def origin(self) -> object:
        """What to call the starting weights in a message."""
        return self.recipe.model.name if self.recipe.model.pretrained is True else self.recipe.model.pretrained

    @property
    def loads_weights(self) -> bool:
        return self.pretrained is not None and (self.download or self.pretrained.is_local)

    @property
    def as_asked(self) -> R:
        assert self.asked is not None, "a stored run has nothing left to decide"
        return self.asked

    @property
    def features(self) -> KnownFeatures | None:
        """Those that are known of the images as the network now sees them."""
        known = self.known_features
        return known if known and known.preprocessing == self.preprocessing else None

    def open_splits(self) -> Splits:
        if self.splits is not None:
            return self.splits
        data = task_data(self.recipe, self.preprocessing.size, self.lineage)
        log.info(data.summary(splits := data.open()))
        return splits

    def initialising(self, part: str = "weights") -> AbstractContextManager[object]:
        """Modules made inside get their first weights from the seed."""
        stack = ExitStack()
        stack.enter_context(borrowed_globals(derive_seed(self.recipe.seed, part)))
        stack.enter_context(self.device or nullcontext())
        return stack

    def load_into(self, network: nn.Module, heads: Collection[str], *, keep_head: bool) -> bool:
        assert self.pretrained is not None
        is_guessed = self.asked is not None and self.asked.model.name == "auto" and self.pretrained.network is None
        return load_weights(
            network,
            self.pretrained.fetch(),
            heads,
            self.origin,
            keep_head=keep_head,
            prefix=self.recipe.model.prefix,
            trained_size=self.pretrained.trained_size,
            is_guessed=is_guessed,
        )


@dataclass(frozen=True)
class BuiltTask:
    recipe: Recipe
    """Resolved: no `auto` is left in what is computed."""
    splits: Splits
    metadata: ModelMetadata
    transform: Transform
    task: Task
    clock: Clock
    teacher: Callable[[], str] | None = None
    """Gives the fingerprint of the model that it learns from, which a resume must find unchanged."""
    needs_calibration: bool = field(default=False, kw_only=True)
    search: SearchRecord | None = field(default=None, kw_only=True)
    probe: "Probe | None" = field(default=None, kw_only=True)
    images: Dataset | None = field(default=None, kw_only=True)
    """Those that batches are drawn from, if not just `splits.train`."""

    @property
    def metrics(self) -> Metrics:
        return {**task_spec(self.recipe.task).metrics, **self.task.metric_info}

    @property
    def metric(self) -> Metric:
        """The one that picks the best weights."""
        return metric_named(self.metrics, self.task.metric)

    @property
    def classes(self) -> Sequence[str]:
        """What training tells apart: the classes of the model, or the identities of the centres."""
        return self.splits.train.classes if self.task.centers else self.metadata.classes


def usual_optimizer(recipe: Recipe, backbone: nn.Module) -> dict[str, Any]:
    """The keys of `optimizer` that are still `auto`, for training with labels."""
    rate = usual_rate(recipe.optimizer)
    if recipe.model.pretrained is not False and recipe.quantization is not None:
        rate = float(f"{rate * _AFTER_CALIBRATION:g}")
    elif recipe.model.pretrained is not False and not batch_norms(backbone):
        rate = float(f"{rate * min(1, math.sqrt(_AT_USUAL_RATE / max(1, count_parameters(backbone)))):.2g}")
    return autos(recipe.optimizer, lr=rate, weight_decay=usual_decay(recipe.optimizer))


def clock_of(train: Train, samples: int) -> Clock:
    size = samples if train.epoch_size is None else train.epoch_size * (samples if train.epoch_size <= 1 else 1)
    rounded = math.ceil if train.epoch_rounding == "ceil" else math.floor
    epoch = max(1, rounded(round(size) / train.batch))
    total = Clock(epoch, 0).steps(f"{train.epochs:.9f} epochs") if train.steps is None else train.steps
    return Clock(epoch, total)
