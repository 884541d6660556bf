"""The defaults that follow from the version and from the starting weights."""

from dataclasses import replace
from typing import Any

from parfocal.config.sections.fields import autos
from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.optim.optimizers import usual_rate
from parfocal.tasks.dino.config import Dino, DinoRecipe
from parfocal.tasks.dino.network import ADDED
from parfocal.training.setup.request import BuildRequest

_RATE_AT_BATCH_256 = 0.5
"""Of the optimizer's usual rate, which gives the published 5e-4 for AdamW."""
_NEW_OVER_PRETRAINED = 10
"""How much faster new heads learn than the backbone that they are put on."""
_WEIGHT_DECAY = 0.04
_RELEASED_SIZE, _TRAINED_SIZE = 518, 224
"""DINOv2 had the larger one only for its last steps."""
_KOLEO_GROUP = 16
"""A micro-batch holds a whole group with its patch outputs, so the whole batch would not fit."""
_OF_VERSION_2 = ("patch_weight", "mask_ratio", "koleo_weight")


def with_defaults(request: BuildRequest[DinoRecipe]) -> BuildRequest[DinoRecipe]:
    recipe, asked = request.recipe, request.asked
    settings, is_pretrained = recipe.dino, recipe.model.pretrained is not False
    names = (recipe.model.name, request.pretrained.network if request.pretrained else None)
    is_dinov2 = not names_code(recipe.model.name) and any("dinov2" in name for name in names if name)
    version = (2 if is_dinov2 and is_pretrained else 1) if settings.version == "auto" else settings.version
    if version == 1:
        _refuse_keys_of_version_2(settings)
    elif settings.version == "auto":
        log.info("The weights are DINOv2's, so its objective goes on. For DINO's, set dino.version=1.")
    own = autos(
        settings,
        version=version,
        freeze_backbone="20%" if is_pretrained else 0,
        # New heads give nearly even targets, and a short run has no time to sharpen softer ones.
        teacher_temperature=0.07 if version == 2 and not is_pretrained else 0.04,
        temperature_warmup="30%" if version == 2 else 0,
        teacher_momentum=0.992 if version == 2 else 0.996,
    )
    optimizer = autos(recipe.optimizer, layer_decay=0.9 if version == 2 or is_pretrained else 1.0)
    recipe = recipe.changed(dino=own, optimizer=optimizer | _rates(recipe, is_pretrained=is_pretrained))
    if asked is None:
        return replace(request, recipe=recipe)
    if version == 2 and settings.koleo_weight and not settings.head.batch_norm:
        batch = recipe.train.batch
        group = max((size for size in range(2, _KOLEO_GROUP + 1) if batch % size == 0), default=batch)
        recipe = recipe.changed(train=autos(asked.train, norm_batch=group))
    is_of_a_run = request.pretrained is not None and request.pretrained.metadata is not None
    if is_dinov2 and recipe.data.size == _RELEASED_SIZE and not is_of_a_run and "img_size" not in asked.model.args:
        recipe = recipe.changed(data=autos(asked.data, size=_TRAINED_SIZE))
    return replace(request, recipe=recipe, preprocessing=Preprocessing.from_recipe(recipe.data))


def _rates(recipe: DinoRecipe, *, is_pretrained: bool) -> dict[str, Any]:
    optimizer, batches, rules = recipe.optimizer, recipe.train.batch / 256, {}
    rate = usual_rate(optimizer) * _RATE_AT_BATCH_256 * batches
    if is_pretrained and optimizer.lr == "auto":
        rate /= _NEW_OVER_PRETRAINED * max(1, batches)
        new = {"match": [ADDED], "lr_scale": _NEW_OVER_PRETRAINED}
        rules = {"rules": [*(rule.model_dump() for rule in optimizer.rules), new]}
    return autos(optimizer, lr=float(f"{rate:g}"), weight_decay=_WEIGHT_DECAY) | rules


def _refuse_keys_of_version_2(settings: Dino) -> None:
    for key in _OF_VERSION_2:
        if getattr(settings, key) != Dino.model_fields[key].default:
            raise BadInputError(f"dino.{key} has no effect in version 1. Leave it out, or add dino.version=2.")
