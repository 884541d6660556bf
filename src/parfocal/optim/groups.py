"""Which parameters get which multiples of the learning rate and the weight decay."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from timm.models import group_parameters
from torch import nn

from parfocal.config.sections.optimization import Optimizer
from parfocal.core.patterns import is_inside, select


class Scales(NamedTuple):
    lr: float
    decay: float


def parameter_scales(network: nn.Module, settings: Optimizer, *, wildcards: bool = True) -> dict[str, Scales]:
    """The multipliers of each trainable parameter. Patterns are matched against the whole network.

    `wildcards`: whether the network's own `no_weight_decay()` may hold them, as timm's do.
    """
    names = [name for name, _ in network.named_parameters()]
    if settings.no_decay == "auto":
        exempt = _usually_exempt(network, wildcards)
    else:
        exempt = select(settings.no_decay, names, "optimizer.no_decay")
    lr, decay = dict.fromkeys(names, 1.0), {name: float(name not in exempt) for name in names}
    for place, rule in reversed(list(enumerate(settings.rules))):  # so that the first rule wins
        covered = select(rule.match, names, f"optimizer.rules.{place}.match")
        if rule.lr_scale is not None:
            lr |= dict.fromkeys(covered, rule.lr_scale)
        if rule.decay_scale is not None:
            decay |= dict.fromkeys(covered, rule.decay_scale)
    if settings.layer_decay != "auto" and settings.layer_decay < 1:
        depths = _depths(network)
        last = max(depths.values())
        lr = {name: scale * settings.layer_decay ** (last - depths[name]) for name, scale in lr.items()}
    return {name: Scales(lr[name], decay[name]) for name, weight in network.named_parameters() if weight.requires_grad}


def _usually_exempt(network: Any, wildcards: bool) -> set[str]:
    own = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
    return {
        name
        for name, weight in network.named_parameters()
        if weight.ndim <= 1
        or name.endswith(".bias")
        or any(is_inside(name, exempt) or (wildcards and fnmatchcase(name, exempt)) for exempt in own)
    }


def _depths(network: Any) -> dict[str, int]:
    """timm's layer of each parameter, from 0 at the input. Other networks are numbered as they were defined."""
    if hasattr(network, "group_matcher"):
        return dict(group_parameters(network, network.group_matcher(coarse=False), reverse=True))
    depths = dict.fromkeys((name for name, _ in network.named_parameters()), 0)
    for depth, layer in enumerate(_layers(network, "")):
        depths |= {name: depth for name in depths if is_inside(name, layer)}
    return depths


def _layers(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _layers(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name
