"""From a request that may name no network to one that does, within the user's limits."""

import math
import statistics
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from parfocal.core.errors import BadInputError
from parfocal.core.messages import columns, log
from parfocal.core.seeding import borrowed_globals, numpy_random
from parfocal.data.dataset import Dataset
from parfocal.data.splits.sets import Splits
from parfocal.models import portfolio
from parfocal.models.building import build_network
from parfocal.tasks.common.search.candidates import Candidate, asks_for_steps, leaves_the_choice, whole_images
from parfocal.tasks.common.search.limits import exceeded_limit
from parfocal.tasks.common.search.trials import MOST_FOR_FROZEN, Describe, Trials
from parfocal.training.setup.linear_probe import SAMPLES, Probe, Sample
from parfocal.training.setup.request import BuildRequest, R

_MOST_CLASSES = 32
_MEASURED_IMAGES = 32
_CROP_TRIAL_SHARE = 0.15
"""The most of a budget to spend on trying crops and flips."""
_FEW_TO_VALIDATE = 200
"""The best of many looks at fewer images is more often a lucky model than a better one."""


def with_network(request: BuildRequest[R], splits: Splits, probe: Probe, describe: Describe) -> BuildRequest[R]:
    """The limits are spent by it: the resolved recipe gives the same model on any machine."""
    if (asked := request.asked) is None:
        return request
    if not leaves_the_choice(asked):
        _check_limits(request, describe)
        request = _going_on(request, len(splits.train))
    elif request.process_group is None or not request.download:
        first = portfolio.PORTFOLIO[0]
        request = Candidate(first, first.first_sizes(_image_side(splits.train))[0]).request(request)
        if request.process_group is not None:
            log.info(f"This shows {first.network}, the first to be tried. A run chooses on the training images.")
    else:
        request = _chosen(request, splits, probe, describe)
    return replace(request, recipe=request.recipe.changed(model={"max_latency": None, "max_size": None}))


def _chosen(request: BuildRequest[R], splits: Splits, probe: Probe, describe: Describe) -> BuildRequest[R]:
    asked, group = request.as_asked, request.process_group
    assert group is not None
    sample = Sample.of(splits.train, asked.seed, most_classes=_MOST_CLASSES)
    trial, record = group.from_main(
        lambda: Trials(request, splits, sample, probe, describe, _image_side(splits.train)).run()
    )
    log.info(
        f"Trying pretrained networks, with only their last layer fitted to the images:\n{columns(record.rows(), 4)}"
    )
    request = replace(trial.candidate.request(request), search=record, known_features=trial.known)
    if (deadline := request.deadline) is None:
        if not trial.is_tuned and not asks_for_steps(asked):
            return _frozen(request)
    elif group.from_main(lambda: 3 * SAMPLES * trial.seconds > _CROP_TRIAL_SHARE * (deadline - time.time())):
        request = whole_images(request, "whole")
    is_small = sum(map(len, splits.val.values())) < _FEW_TO_VALIDATE
    if is_small and asked.evaluate.every == type(asked.evaluate)().every and not asked.train.early_stopping.patience:
        request = replace(request, recipe=request.recipe.changed(evaluate={"every": 0}))
    return request


def _going_on(request: BuildRequest[R], images: int) -> BuildRequest[R]:
    """A run that starts from one with a chosen backbone treats that backbone as the first did."""
    asked, start, backbone = request.as_asked, request.pretrained, portfolio.backbone_named(request.recipe.model.name)
    is_open = (asked.model.name, asked.model.freeze, asked.quantization) == ("auto", (), None)
    if not (is_open and start and start.metadata and backbone in portfolio.PORTFOLIO and backbone):
        return request
    may_stay_frozen = asked.model.new_head is not False and not asked.train.has_length and not asks_for_steps(asked)
    model: dict[str, Any] = {"freeze": backbone.frozen}
    if stays_frozen := backbone.is_heavy and images <= MOST_FOR_FROZEN and may_stay_frozen:
        model["new_head"] = True  # as nothing else would learn from the new images
    request = replace(request, recipe=request.recipe.changed(model=model))
    return _frozen(request) if stays_frozen else request


def _frozen(request: BuildRequest[R]) -> BuildRequest[R]:
    request, train = whole_images(request), {"epochs": None, "steps": 0}
    return replace(request, recipe=request.recipe.changed(train=train), asked=request.as_asked.changed(train=train))


def _check_limits(request: BuildRequest[R], describe: Describe) -> None:
    model, metadata = request.recipe.model, describe(request)
    if not (model.max_latency or model.max_size) or request.process_group is None:
        return

    def check() -> None:
        with request.initialising():
            network = build_network(model.name, model.args, len(metadata.head_names), request.preprocessing.shape)
        if exceeded := exceeded_limit(model, network, metadata):
            raise BadInputError(f"{model.name} cannot be deployed: {exceeded}. Raise that, or set model.name=auto.")

    request.process_group.from_main(check)


def _image_side(images: Dataset) -> float:
    """That of a square with the area of a typical image."""
    sides = []
    with borrowed_globals(0):  # a user's own Dataset may draw
        for index in numpy_random(0, "sizes").permutation(len(images))[:_MEASURED_IMAGES].tolist():
            with suppress(Exception), images.open(index) as image:  # whoever trains on it reports a fault
                sides.append(math.sqrt(image.width * image.height))
    return statistics.median(sides or [0])
