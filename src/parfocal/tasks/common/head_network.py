"""Building a network that ends in a head, for the tasks that fit one."""

from typing import Any

import torch
from torch import Tensor, nn

from parfocal.config.sections.fields import Auto, autos
from parfocal.core.errors import BadInputError
from parfocal.models.adapters import initialise
from parfocal.models.building import build_network, output_width
from parfocal.models.freeze import freeze
from parfocal.models.heads import head_modules, is_linear
from parfocal.training.setup.request import BuildRequest, R, usual_optimizer


def network_with_head(request: BuildRequest[Any], width: int) -> nn.Module:
    """With its first weights and its frozen parts, but not yet its starting weights."""
    model, shape = request.recipe.model, request.preprocessing.shape
    with request.initialising():
        network = build_network(model.name, model.args, width, shape)
        output_width(network, model.name, shape, width)
        initialise(network, model.init)
    freeze(network, model.freeze, head_modules(network, width))
    return network


def with_head_settings(recipe: R, network: nn.Module, width: int, fit_head: Auto | bool, *, new_head: bool) -> R:
    """Decide what depends on the network as it was built. `fit_head` is the key of that name in the task's section."""
    is_pretrained = recipe.model.pretrained is not False
    heads = list(head_modules(network, width).values())
    can_fit = bool(heads) and all(map(is_linear, heads))
    if fit_head is True and not can_fit:
        raise BadInputError(
            f"{recipe.task}.fit_head needs a linear head, and {recipe.model.name} has none. Turn it off."
        )
    if fit_head == "auto":
        fit_head = is_pretrained and new_head and can_fit and all(p.requires_grad for p in heads[0].parameters())
    return recipe.changed(
        model={"new_head": new_head},
        optimizer=usual_optimizer(recipe, network),
        evaluate=autos(recipe.evaluate, at_start=fit_head or (is_pretrained and recipe.quantization is not None)),
        **{recipe.task: {"fit_head": fit_head}},
    )


def has_bias(network: nn.Module, width: int) -> bool:
    return next(iter(head_modules(network, width).values())).bias is not None


@torch.no_grad()
def set_head(network: nn.Module, weight: Tensor, bias: Tensor) -> None:
    head: Any
    for head in head_modules(network, len(bias)).values():
        head.weight.copy_(weight.view(head.weight.shape))
        if head.bias is not None:
            head.bias.copy_(bias)
