"""Everything that a recipe computes, built and checked, before any of it is laid out or written."""

import math
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from parfocal.core.contracts import Batch, Task
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.core.seeding import borrowed_globals, derive_seed
from parfocal.data.augmentation import Augmentation
from parfocal.data.loading import Loader
from parfocal.data.preprocessing import Preprocessing
from parfocal.data.splits import Splits, open_splits
from parfocal.data.stream import Order, TrainingBatches, Transform
from parfocal.engine.resolving import resolve_inputs, resolve_training
from parfocal.execution.devices import choose_precision, device_memory
from parfocal.execution.layout import Layout, Machine, arrange
from parfocal.execution.team import Team
from parfocal.models.building import build_network, check_classifier
from parfocal.models.description import Description
from parfocal.models.freezing import freeze
from parfocal.models.heads import head_modules
from parfocal.models.loading import load_weights
from parfocal.models.pretrained import Pretrained
from parfocal.models.survey import Survey, survey_network
from parfocal.models.weight_files import read_tensors
from parfocal.optim.groups import parameter_scales
from parfocal.optim.optimizers import Optimization
from parfocal.optim.schedules import TimedSchedule
from parfocal.recipe.durations import Clock
from parfocal.recipe.fields import decided
from parfocal.recipe.schema import Recipe, Train
from parfocal.tasks.classify.task import Classification, activation_of


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe
    """Resolved: no `auto` is left in what is computed."""
    splits: Splits
    description: Description
    transform: Transform
    task: Task
    survey: Survey
    optimization: Optimization
    clock: Clock

    def layout(self, team: Team) -> Layout:
        precision = choose_precision(self.recipe.execution.precision, team.device)
        machine = Machine(team.size, team.host_size, precision, device_memory(team.device))
        return arrange(self.recipe.execution, self.recipe.train, self.task, self.survey, machine)

    def load(self, loader: Loader, rows: range, steps: range) -> Generator[Batch]:
        recipe, images = self.recipe, self.splits.train
        order = Order(len(images), recipe.seed, recipe.augment.repeats)
        return loader.load(TrainingBatches(images, self.transform, order, recipe.train.batch_size, rows), steps)


def assemble(recipe: Recipe, *, trust_code: bool = False, download: bool = True) -> Assembly:
    """For a new run. Without `download`, weights that are not on this machine are left unloaded."""
    return assemble_resolved(*resolve_inputs(recipe, trust_code=trust_code), download=download)


def assemble_resolved(
    recipe: Recipe, pretrained: Pretrained | None = None, *, download: bool = True, device: torch.device | None = None
) -> Assembly:
    """A resume comes straight here, with no starting weights: they may be long gone."""
    preprocessing = Preprocessing.from_recipe(recipe.data)
    splits = open_splits(recipe.data, recipe.seed, preprocessing.size)
    classes, model = splits.train.classes, recipe.model
    if len(classes) < 2:
        raise BadInputError(
            f"{splits.train.origin} has only the class {classes[0]!r}, and a classifier needs two or more. "
            "Name the folder that holds the class folders."
        )
    if recipe.train.early_stopping.patience and not splits.val:
        raise BadInputError("train.early_stopping needs validation data. Set data.val.")
    transform = Augmentation(recipe.augment, preprocessing, recipe.data.scaled_decode)
    with borrowed_globals(derive_seed(recipe.seed, "weights")), device or nullcontext():
        network = build_network(model.name, model.args, len(classes), preprocessing.shape)
        check_classifier(network, model.name, len(classes), preprocessing.shape)
    freeze(network, model.freeze)
    new_head = model.new_head is not False
    if pretrained is not None:
        new_head = _start_from(pretrained, network, recipe, classes, download)
    recipe = resolve_training(recipe, network, len(classes), new_head=new_head)
    task = Classification(recipe, network, splits.train, preprocessing)
    clock = clock_of(recipe.train, len(splits.train))
    optimization = Optimization(
        recipe.optimizer,
        parameter_scales(network, recipe.optimizer),
        TimedSchedule(recipe.schedule, clock),
        TimedSchedule(recipe.weight_decay_schedule, clock, "weight_decay_schedule"),
    )
    description = Description(
        classes=classes,
        activation=activation_of(recipe.classify),
        preprocessing=preprocessing,
        network=model.name,
        network_args=model.args,
    )
    survey = survey_network(network, task.example_inputs(min(2, decided(recipe.train.norm_batch)))[0].to(device))
    return Assembly(recipe, splits, description, transform, task, survey, optimization, clock)


def clock_of(train: Train, samples: int) -> Clock:
    size = samples if train.epoch_size is None else train.epoch_size * (samples if train.epoch_size <= 1 else 1)
    rounded = math.ceil if train.epoch_rounding == "ceil" else math.floor
    epoch = max(1, rounded(round(size) / train.batch_size))
    return Clock(
        epoch, train.steps if train.steps is not None else Clock(epoch, 0).updates(f"{train.epochs:.9f} epochs")
    )


def _start_from(
    pretrained: Pretrained, network: nn.Module, recipe: Recipe, classes: tuple[str, ...], download: bool
) -> bool:
    """Load the starting weights, and say whether the head is new."""
    model = recipe.model
    fits = pretrained.classes in (None, classes) and pretrained.config.get("num_classes", len(classes)) == len(classes)
    keep_head = fits if model.new_head == "auto" else not model.new_head
    if not (download or pretrained.is_local):
        return not keep_head
    origin = model.name if pretrained.origin is True else pretrained.origin
    tensors = read_tensors(pretrained.fetch(), model.prefix)
    kept = load_weights(network, tensors, head_modules(network, len(classes)), origin, keep_head=keep_head)
    if model.new_head is False and not kept:
        raise BadInputError(f"model.new_head is false, but {origin} has no head for {len(classes)} classes.")
    log.info(f"Starting from {origin}, with {'its own' if kept else 'a new'} head.")
    return not kept
