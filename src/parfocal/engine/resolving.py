"""Replacing each `auto` that decides what is computed. None of them looks at `execution` or at the machine."""

from pathlib import Path
from typing import Any

from torch import nn

from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError
from parfocal.data.splits import locate_splits
from parfocal.models.building import timm_config
from parfocal.models.freezing import batch_norms
from parfocal.models.heads import head_modules, is_linear
from parfocal.models.pretrained import Pretrained, data_defaults, is_hub_name, named_weights, own_weights
from parfocal.optim.optimizers import USUAL_DECAY, USUAL_RATE
from parfocal.recipe.data import Data
from parfocal.recipe.loading import refuse_untrusted
from parfocal.recipe.schema import DEFAULT_EPOCHS, Model, Recipe

DEFAULT_NETWORK = "resnet18"
_SMALL_IMAGE = 64
_GENTLER_FINE_TUNING = 0.1
"""Without BatchNorm to absorb changes of scale, pretrained weights do not survive an optimizer's usual rate."""


def resolve_inputs(recipe: Recipe, *, trust_code: bool) -> tuple[Recipe, Pretrained | None]:
    """Decide the network, its starting weights, the preprocessing and the splits."""
    model, pretrained = _resolve_model(recipe.model, trust_code)
    defaults = data_defaults(timm_config(model["name"])) | (pretrained.data if pretrained else {})
    data: dict[str, Any] = resolve_preprocessing(recipe.data, defaults, model["args"]) | locate_splits(recipe.data)
    train, size = recipe.train, data["size"]
    is_small = (size if isinstance(size, int) else max(size)) <= _SMALL_IMAGE
    divisors = [group for group in range(8, 33) if train.batch_size % group == 0]
    resolved = recipe.changed(
        model=model,
        data=data,
        augment=_autos(recipe.augment, crop="padded" if is_small else "resized"),
        train=_autos(train, norm_batch=max(divisors, default=train.batch_size))
        | ({"epochs": DEFAULT_EPOCHS} if train.epochs is None and train.steps is None else {}),
    )
    return resolved, pretrained


def resolve_preprocessing(data: Data, defaults: dict[str, Any], network_args: dict[str, Any]) -> dict[str, Any]:
    from_args = {"size": network_args.get("img_size"), "channels": network_args.get("in_chans")}
    defaults = defaults | {key: value for key, value in from_args.items() if value is not None}
    channels = defaults["channels"] if data.channels == "auto" else data.channels
    if channels not in (1, 3):
        raise BadInputError(f"The model asks for images of {channels} channels. Set data.channels to 1 or 3.")
    for key in ("mean", "std"):
        values = list(defaults[key])
        if data.channel_order not in ("auto", defaults["channel_order"]):
            values.reverse()
        defaults[key] = values if len(values) == channels else [round(sum(values) / len(values), 6)] * channels
    return {key: value if getattr(data, key) == "auto" else getattr(data, key) for key, value in defaults.items()}


def resolve_training(recipe: Recipe, network: nn.Module, classes: int, *, new_head: bool) -> Recipe:
    """Decide what depends on the network as it was built."""
    is_pretrained = recipe.model.pretrained is not False
    heads = list(head_modules(network, classes).values())
    can_fit = bool(heads) and all(map(is_linear, heads))
    if recipe.classify.fit_head is True and not can_fit:
        raise BadInputError(f"classify.fit_head needs a linear head, and {recipe.model.name} has none. Turn it off.")
    fit_head = recipe.classify.fit_head
    if fit_head == "auto":
        fit_head = is_pretrained and new_head and can_fit and all(p.requires_grad for p in heads[0].parameters())
    rate = USUAL_RATE[recipe.optimizer.name]
    if is_pretrained and not batch_norms(network):
        rate = float(f"{rate * _GENTLER_FINE_TUNING:g}")
    return recipe.changed(
        model={"new_head": new_head},
        optimizer=_autos(recipe.optimizer, lr=rate, weight_decay=USUAL_DECAY[recipe.optimizer.name]),
        evaluate=_autos(recipe.evaluate, at_start=fit_head),
        classify={"fit_head": fit_head},
    )


def _resolve_model(model: Model, trust_code: bool) -> tuple[dict[str, Any], Pretrained | None]:
    name, where, args = model.name, model.pretrained, model.args
    pretrained = named_weights(where) if isinstance(where, str) and where != "auto" else None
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
    name = DEFAULT_NETWORK if name == "auto" else name
    if where is False:
        pretrained = None
    elif pretrained is None and (pretrained := own_weights(name)) is None and where is True:
        raise BadInputError(
            f"model.pretrained is true, but {name} has no weights of its own. Name a file, or set false."
        )
    return {"name": name, "args": args, "pretrained": pretrained.origin if pretrained else False}, pretrained


def _autos(section: Any, **choices: Any) -> dict[str, Any]:
    return {key: value for key, value in choices.items() if getattr(section, key) == "auto"}
