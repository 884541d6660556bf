"""A classifier's starting weights, and whether their head has the data's classes in their order."""

import copy
import math

import numpy as np
import torch
from torch import nn

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset, Floats, Mask
from parfocal.models.heads import WithEmbeddings, head_modules, scale_head
from parfocal.models.memory_format import to_channels_last
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.training.setup.linear_probe import BEYOND_CHANCE, Sample
from parfocal.training.setup.request import BuildRequest

_MEAN_SHORTFALL, _CLASS_SHORTFALL = 0.05, 0.1


def load_start(request: BuildRequest[ClassifyRecipe], network: nn.Module, train: Dataset) -> bool:
    """Load the starting weights, and say whether the head is new."""
    asked, pretrained, classes = request.recipe.model.new_head, request.pretrained, tuple(train.classes)
    if pretrained is None:
        return asked is not False
    is_unnamed = asked == "auto" and pretrained.may_have_classes(classes)
    keep_head = is_unnamed or pretrained.names_classes(classes) if asked == "auto" else not asked
    if not request.loads_weights:
        return not keep_head
    heads = head_modules(network, len(classes))
    fresh = {head: copy.deepcopy(head.state_dict()) for head in heads.values()}
    kept, why = request.load_into(network, heads, keep_head=keep_head), ""
    if asked is False and not kept:
        raise BadInputError(f"model.new_head is false, but {request.origin} has no head for {len(classes)} classes.")
    is_calibrated_anew = request.recipe.evaluate.calibrate is True and request.recipe.quantization is None
    if kept and is_calibrated_anew and pretrained.metadata and pretrained.metadata.temperature:
        scale_head(heads.values(), pretrained.metadata.temperature)  # or the first steps would go to undoing it
    if kept and is_unnamed and heads and request.process_group is not None:
        kept = request.process_group.from_main(lambda: _head_fits(network, train, request))
        why = ", which fits the training images" if kept else ": their own does not fit the training images"
        for head, state in () if kept else fresh.items():
            head.load_state_dict(state)
    log.info(f"Starting from the weights {request.origin}, with {'their own' if kept else 'a new'} last layer{why}.")
    return not kept


def _head_fits(network: nn.Module, train: Dataset, request: BuildRequest[ClassifyRecipe]) -> bool:
    """It must beat chance, and do about as well as a new head would: on the whole, and half as well on every class."""
    assert request.process_group is not None
    classes, seed, multi_label = len(train.classes), request.recipe.seed, request.recipe.data.multi_label is True
    both = WithEmbeddings(copy.deepcopy(network), classes).eval().to(request.process_group.device)
    to_channels_last(both)
    sample, outputs = Sample.of(train, seed).outputs(
        lambda images: torch.cat(both(images), 1), request.preprocessing, request, "trying the head"
    )
    if not len(outputs):
        return False
    logits, probe = (
        outputs[0].numpy()[:, sample.classes],
        sample.held_out_scores(outputs[..., classes:], sample.truth, seed)[0],
    )
    own, new = (
        _correlations(scores > threshold if multi_label else scores == scores.max(1, keepdims=True), sample.truth)
        for scores, threshold in ((logits, 0.0), (probe, 0.5))
    )
    by_chance = BEYOND_CHANCE / math.sqrt(len(logits))
    return bool(own.mean() > max(by_chance, new.mean() - _MEAN_SHORTFALL) and all(own >= new / 2 - _CLASS_SHORTFALL))


def _correlations(predicted: Mask, truth: Mask) -> Floats:
    """Matthews', for each class."""
    covariance = (predicted & truth).mean(0) - predicted.mean(0) * truth.mean(0)
    return np.asarray(covariance / np.maximum(predicted.std(0) * truth.std(0), 1e-12))
