"""Networks by name: timm's, our own, or the user's callable."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg
from torch import nn

import parfocal.models.architectures.cnn_mini
import parfocal.models.architectures.face_networks
import parfocal.models.architectures.riformer
import parfocal.models.architectures.vit_mini  # noqa: F401 (they register themselves with timm)
from parfocal.core.callables import import_callable, names_code
from parfocal.core.errors import BadInputError, first_line, suggestion
from parfocal.models.adapters import ADAPTERS
from parfocal.models.memory_format import settle_memory_format

_SET_ELSEWHERE = {
    "pretrained": "model.pretrained",
    "checkpoint_path": "model.pretrained",
    "pretrained_cfg": "model.pretrained",
    "pretrained_cfg_overlay": "model.pretrained",
}


def timm_config(name: str) -> PretrainedCfg | None:
    """What timm knows of the model: its input and its weights. None for a user's callable."""
    if names_code(name):
        return None
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = suggestion(architecture, timm.list_models(), count=2)
        raise BadInputError(
            f"model.name: {name!r} is unknown.{close} Give a timm model, or package.module:callable for your own."
        )
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        tagged = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise BadInputError(f"model.name: {architecture} has no weights tagged {tag!r}. It has: {tagged}.") from error


def build_network(name: str, args: Mapping[str, Any], classes: int, shape: tuple[int, int, int]) -> nn.Module:
    """A network with fresh weights, for inputs of (channels, height, width)."""
    channels, height, width = shape
    for key, value, source in (("num_classes", classes, "the data"), ("in_chans", channels, "data.channels")):
        if args.get(key, value) != value:
            raise BadInputError(f"model.args.{key} is {args[key]}, but {source} gives {value}. Leave the key out.")
    known = {"num_classes": classes, "in_chans": channels, "img_size": height if height == width else (height, width)}
    config = timm_config(name)
    if config is None:
        constructor = import_callable(name, "model.name")
        given = _accepted_by(constructor, known)
    else:
        if misplaced := next((key for key in args if key in _SET_ELSEWHERE), None):
            raise BadInputError(f"model.args.{misplaced} is not allowed. Use {_SET_ELSEWHERE[misplaced]}.")
        constructor = timm.create_model
        given = {"model_name": name} | {k: v for k, v in known.items() if k != "img_size" or config.fixed_input_size}
    try:
        adapters = {} if config is None else {key: adapt for key, adapt in ADAPTERS.items() if key in args}
        network = constructor(**(given | {key: value for key, value in args.items() if key not in adapters}))
        for key, adapt in adapters.items():
            adapt(network, args[key])
    except Exception as error:
        raise BadInputError(
            f"{name} cannot be built for {height}×{width} images with model.args {dict(args)}: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error
    if not isinstance(network, nn.Module):
        raise BadInputError(f"model.name: {name} returned a {type(network).__name__}, not a torch.nn.Module.")
    if config is None:
        with suppress(Exception):  # a network that takes no images at all is explained by `output_width`
            settle_memory_format(network, shape)
    return network


def output_width(network: nn.Module, name: str, shape: tuple[int, int, int], wanted: int = 0) -> int:
    """Run two blank images through, so that a wrong size or output is found before any work. 0 wants any width."""
    try:
        with torch.no_grad():
            output = network.eval()(torch.zeros(2, *shape))
    except Exception as error:
        raise BadInputError(
            f"{name} cannot take images of {'×'.join(map(str, shape))}: {first_line(error)} "
            "Check data.size, data.channels and model.args."
        ) from error
    if not isinstance(output, torch.Tensor) or output.ndim != 2 or output.shape != (2, wanted or output.shape[1]):
        found = f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
        expected = f"logits of shape (2, {wanted})" if wanted else "one vector each"
        raise BadInputError(f"{name} must return {expected} for 2 images, but returned {found}.")
    return output.shape[1]


def _accepted_by(constructor: Any, known: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in known.items() if key in parameters or (takes_any and key == "num_classes")}
