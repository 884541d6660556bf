"""Building a regression task."""

from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from parfocal.config.sections.fields import autos
from parfocal.core.errors import BadInputError, suggestion
from parfocal.core.messages import log
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.models.heads import head_modules
from parfocal.tasks.common.fine_tuning import with_fine_tuning
from parfocal.tasks.common.head_network import network_with_head, with_head_settings
from parfocal.tasks.common.search.choice import with_network
from parfocal.tasks.common.search.probes import ValueProbe
from parfocal.tasks.common.student_data import StudentData, ready_to_train
from parfocal.tasks.regress.config import RegressRecipe
from parfocal.tasks.regress.data.invariance import Invariance, scaled_values
from parfocal.tasks.regress.data.reader import ValuedImages, valued
from parfocal.tasks.regress.metrics import SELECTION_METRICS
from parfocal.tasks.regress.model import RegressorMetadata, Target
from parfocal.tasks.regress.task import Regression
from parfocal.tasks.regress.units import rescale_head
from parfocal.training.setup.crop_and_flip import with_crop_and_flip
from parfocal.training.setup.request import BuildRequest, BuiltTask, clock_of


def build_regression(request: BuildRequest[RegressRecipe]) -> BuiltTask:
    splits = request.open_splits()
    targets = _targets(train := valued(splits.train))
    request = replace(request, recipe=_with_metric(request.recipe, len(targets)))
    describe, probe = partial(_metadata, targets), ValueProbe(partial(scaled_values, targets))
    if both := StudentData.of(request, splits, lambda images: valued(images).values):
        train = _with_values(both, train)
    request = with_fine_tuning(with_network(request, splits, probe, describe), len(train))
    request = with_crop_and_flip(request, train, Invariance(targets), safe_crop="center")
    recipe, preprocessing = request.recipe, request.preprocessing
    splits, images = ready_to_train(request, splits, train, both)

    metadata = describe(request)
    network = network_with_head(request, len(targets))
    new_head = _load_start(request, network, metadata)
    recipe = with_head_settings(recipe, network, len(targets), recipe.regress.fit_head, new_head=new_head)
    task = Regression(
        recipe, network, valued(images), metadata, both.known_features(request) if both else request.features
    )
    transform, clock = Augmentation.of(recipe, preprocessing), clock_of(recipe.train, len(images))
    return BuiltTask(
        recipe, splits, metadata, transform, task, clock, search=request.search, probe=probe, images=images
    )


def _with_values(both: StudentData, train: ValuedImages) -> ValuedImages:
    values = np.concatenate([train.values, both.targets[len(train) :]])
    return ValuedImages(**vars(both.images), values=values, targets=train.targets, units=train.units)


def _metadata(targets: tuple[Target, ...], request: BuildRequest[RegressRecipe]) -> RegressorMetadata:
    model, preprocessing = request.recipe.model, request.preprocessing
    return RegressorMetadata(targets=targets, preprocessing=preprocessing, network=model.name, network_args=model.args)


def _targets(train: ValuedImages) -> tuple[Target, ...]:
    targets = []
    for name, unit, column in zip(train.targets, train.units, train.values.T, strict=True):
        if len(np.unique(known := column[~np.isnan(column)])) < 2:
            found = f"is {known[0]:g} for every training image" if len(known) else "is missing for every training image"
            raise BadInputError(f"In {train.origin}, {name!r} {found}, so there is nothing to learn.")
        targets.append(Target.of(name, unit, known))
    return tuple(targets)


def _with_metric(recipe: RegressRecipe, targets: int) -> RegressRecipe:
    """Of several targets, only R² weighs each alike whatever its unit."""
    if (metric := recipe.evaluate.metric) not in (known := ("auto", *SELECTION_METRICS)):
        raise BadInputError(f"evaluate.metric should be one of {', '.join(known)}.{suggestion(metric, known)}")
    return recipe.changed(evaluate=autos(recipe.evaluate, metric="mae" if targets == 1 else "r2"))


def _load_start(request: BuildRequest[RegressRecipe], network: nn.Module, metadata: RegressorMetadata) -> bool:
    """Load the starting weights, and say whether the head is new. Only a run's head is known to give these targets."""
    asked, pretrained = request.recipe.model.new_head, request.pretrained
    if pretrained is None:
        return asked is not False
    stored = pretrained.metadata if isinstance(pretrained.metadata, RegressorMetadata) else None
    keep_head = stored is not None and _is_alike(stored, metadata) if asked == "auto" else not asked
    if not request.loads_weights:
        return not keep_head
    kept = request.load_into(network, head_modules(network, len(metadata.targets)), keep_head=keep_head)
    if asked is False and not kept:
        raise BadInputError(f"model.new_head is false, but {request.origin} has no head for these targets.")
    if kept and not rescale_head(network, stored or metadata.model_copy(update={"is_scaled": False}), metadata):
        log.warning("That last layer cannot be rescaled to these values, so training must first learn their range.")
    log.info(f"Starting from the weights {request.origin}, with {'their own' if kept else 'a new'} last layer.")
    return not kept


def _is_alike(stored: RegressorMetadata, own: RegressorMetadata) -> bool:
    """The same names may stand for other quantities, or for the same in other units."""
    return stored.head_names == own.head_names and all(
        abs(one.median - other.median) < other.spread and 0.5 < one.spread / other.spread < 2
        for one, other in zip(stored.targets, own.targets, strict=True)
    )
