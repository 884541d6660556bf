"""Replacing each `auto` that decides what is computed. None of them looks at `execution` or at the machine."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from parfocal.config.loader import refuse_untrusted
from parfocal.config.recipe import Recipe, Train
from parfocal.config.sections.data import Data
from parfocal.config.sections.fields import autos
from parfocal.config.task_keys import reads, refuse_unread_keys
from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError
from parfocal.data.decode.decoder import USUAL_TONES
from parfocal.data.splits.locator import locate_splits
from parfocal.models.architectures.face_networks import is_face_network
from parfocal.models.weights.pretrained import (
    Pretrained,
    data_defaults,
    input_config,
    is_hub_name,
    named_weights,
    own_weights,
)
from parfocal.training.setup.request import R

CROP_AND_FLIP_KEYS = ("data.resize", "data.crop_fraction", "augment.crop", "augment.flip")
"""Those that the training images decide."""
_SMALL_IMAGE = 64
_SMALLEST_GROUP, _MOST_MIXED = 8, 32
_MOST_NORMALISED = 256
"""What one GPU usually holds, so that it runs PyTorch's BatchNorm once, as a plain loop does."""


def resolve_inputs(recipe: Recipe, *, trust_code: bool, download: bool = False) -> tuple[Recipe, Pretrained | None]:
    """Decide the network, its starting weights, the preprocessing and the splits.

    Crops and flips get their usual values, which `crop_and_flip` takes back unless the images allow them.
    Likewise `with_tones` may replace the white level and the background.
    """
    refuse_unread_keys(recipe)
    resolved, pretrained = resolve_network(recipe, trust_code=trust_code, download=download)
    length = {} if recipe.train.epochs or recipe.train.steps is not None else {"epochs": recipe.DEFAULT_EPOCHS}
    train = batch_keys(recipe.train, recipe.train.batch) | length | {"budget": None}
    evaluate = autos(recipe.evaluate, calibrate=True) if reads(recipe.task, "evaluate.calibrate") else {}
    train |= autos(recipe.train, masks="table")
    data, augment = locate_splits(recipe.with_task_autos()), _mix_group(recipe)
    return resolved.changed(data=data, train=train, augment=augment, evaluate=evaluate), pretrained


def resolve_network(recipe: R, *, trust_code: bool, download: bool) -> tuple[R, Pretrained | None]:
    """The part of `resolve_inputs` that follows from the network."""
    asked, recipe = recipe.data, recipe.with_task_autos()
    model, pretrained = _resolve_model(recipe, trust_code, download)
    defaults = data_defaults(input_config(model["name"])) | asdict(USUAL_TONES)
    defaults |= pretrained.data if pretrained else {}
    data = resolve_preprocessing(recipe.data, defaults, model["args"])
    if defaults["resize"] == "pad":  # which shows the whole image too, as a task's `squash` is meant to
        data |= autos(asked, resize="pad")
    is_small = (size if isinstance(size := data["size"], int) else max(size)) <= _SMALL_IMAGE
    crop = "center" if is_face_network(model["name"]) else "padded" if is_small else "resized"
    augment = autos(recipe.augment, crop=crop, flip=0.5) if reads(recipe.task, "augment") else {}
    return recipe.changed(model=model, data=data, augment=augment), pretrained


def batch_keys(train: Train, batch: int) -> dict[str, Any]:
    group = _largest_group(batch, _MOST_NORMALISED)
    return {"batch_size": batch, "norm_batch": train.norm_batch} | autos(train, norm_batch=group)


def _largest_group(batch: int, most: int) -> int:
    return max((group for group in range(_SMALLEST_GROUP, most + 1) if batch % group == 0), default=batch)


def _mix_group(recipe: Recipe) -> dict[str, int]:
    augment = recipe.augment
    is_open = (augment.mixup or augment.cutmix) and augment.mix_group is None and recipe.train.norm_batch == "auto"
    return {"mix_group": _largest_group(recipe.train.batch, _MOST_MIXED)} if is_open else {}


def resolve_preprocessing(data: Data, defaults: dict[str, Any], network_args: dict[str, Any]) -> dict[str, Any]:
    from_args = {"size": network_args.get("img_size"), "channels": network_args.get("in_chans")}
    from_args = {key: value for key, value in from_args.items() if value is not None}
    try:
        defaults = defaults | Data.model_validate(from_args).model_dump(mode="json", include=set(from_args))
    except ValidationError as error:
        raise BadInputError(
            "model.args.img_size should be one side or [height, width], and model.args.in_chans 1 or 3. "
            "Or leave them out, and set data.size and data.channels."
        ) from error
    channels = defaults["channels"] if data.channels == "auto" else data.channels
    if channels not in (1, 3):
        raise BadInputError(f"The model asks for images of {channels} channels. Set data.channels to 1 or 3.")
    for key in ("mean", "std"):
        values = list(defaults[key])
        if data.channel_order not in ("auto", defaults["channel_order"]):
            values.reverse()
        defaults[key] = values if len(values) == channels else [round(sum(values) / len(values), 6)] * channels
    return {key: value if getattr(data, key) == "auto" else getattr(data, key) for key, value in defaults.items()}


def _resolve_model(recipe: Recipe, trust_code: bool, download: bool) -> tuple[dict[str, Any], Pretrained | None]:
    name, where, args = recipe.model.name, recipe.model.pretrained, recipe.model.args
    pretrained = named_weights(where) if isinstance(where, str) and where != "auto" else None
    if pretrained is not None and name != "auto" and not is_hub_name(name):
        pretrained = pretrained.in_network(name, download=download)
    named_by = pretrained
    if is_hub_name(name):
        name, named_by = "auto", named_weights(name)
        pretrained = pretrained or named_by
    if named_by is not None and named_by.network is not None and name in ("auto", named_by.network):
        if name == "auto" and names_code(named_by.network):
            refuse_untrusted(named_by.network, "model.name", Path(str(named_by.origin)), trust_code)
        name = named_by.network
        args = {
            key: value for key, value in named_by.network_args.items() if key not in ("img_size", "in_chans")
        } | args
    name = recipe.DEFAULT_NETWORK if name == "auto" else name
    if where is False or (where == "auto" and pretrained is None and not recipe.STARTS_PRETRAINED):
        pretrained = None
    elif pretrained is None and (pretrained := own_weights(name)) is None and where is True:
        raise BadInputError(
            f"model.pretrained is true, but {name} has no weights of its own. Name a file, or set false."
        )
    return {"name": name, "args": args, "pretrained": pretrained.origin if pretrained else False}, pretrained
