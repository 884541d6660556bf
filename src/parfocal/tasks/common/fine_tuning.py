"""The batch, the length and the rate for pretrained weights, where the user has set none."""

import math
from dataclasses import replace

from parfocal.config.sections.fields import autos
from parfocal.models.portfolio import backbone_named
from parfocal.optim.optimizers import USUAL_RATE, usual_rate
from parfocal.training.setup.defaults import batch_keys
from parfocal.training.setup.request import BuildRequest, R

_SMALL_BATCH, _SMALL_SET = 32, 5000
"""A small set needs the steps more than it needs exact gradients."""
_FEWEST_STEPS = 50


def with_fine_tuning(request: BuildRequest[R], images: int) -> BuildRequest[R]:
    recipe, asked = request.recipe, request.asked
    if asked is None or recipe.model.pretrained is False or recipe.quantization is not None:
        return request
    train, groups = asked.train, (asked.train.norm_batch, asked.augment.mix_group)
    is_small = train.batch_size == "auto" and images <= _SMALL_SET
    holds_groups = not any(_SMALL_BATCH % group for group in groups if isinstance(group, int))
    keys = batch_keys(train, _SMALL_BATCH) if is_small and holds_groups else {}
    if not train.has_length and train.epoch_size is None:
        epoch = math.ceil(images / keys.get("batch_size", train.batch))
        keys["epochs"] = max(recipe.DEFAULT_EPOCHS, math.ceil(_FEWEST_STEPS / epoch))
    optimizer = {}
    if (backbone := backbone_named(recipe.model.name)) and backbone.rate and not recipe.optimizer.is_users:
        rate = backbone.rate * usual_rate(recipe.optimizer) / USUAL_RATE["adamw"]
        optimizer = autos(asked.optimizer, lr=float(f"{rate:.2g}"))
    return replace(request, recipe=recipe.changed(train=keys, optimizer=optimizer))
