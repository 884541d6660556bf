"""From a rule about each parameter to the few patterns that say the same."""

import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import filter as matching
from typing import Any

import torch
from torch import nn

from parfocal.config.sections.optimization import Optimizer
from parfocal.core.errors import BadInputError
from parfocal.core.patterns import lineage
from parfocal.core.seeding import borrowed_globals
from parfocal.importers.translation import Translation
from parfocal.models.building import build_network
from parfocal.models.heads import head_modules
from parfocal.optim.groups import Scales, parameter_scales

_ANY_CLASSES = 2


def skeleton(recipe: Translation) -> nn.Module:
    """The recipe's network without its values, for the names and shapes."""
    size = recipe["data.size"] or 224
    shape: Any = (recipe["data.channels"] or 3, *([size] * 2 if isinstance(size, int) else size))
    arguments = (recipe["model.name"], recipe["model.args"] or {}, 0 if recipe["task"] else _ANY_CLASSES, shape)
    with borrowed_globals(0):
        try:
            with torch.device("meta"):
                return build_network(*arguments)
        except BadInputError:  # its constructor needs real numbers
            return build_network(*arguments)


def head_init(network: nn.Module, std: float, bias: float = 0.0) -> list[dict[str, Any]]:
    heads = head_modules(network, _ANY_CLASSES)
    names = [
        f"{head}.{name}"
        for head, module in heads.items()
        for name, weight in module.named_parameters()
        if "bn." not in name
    ]
    rules = [
        {"match": [n for n in names if n.endswith("weight")], "std": std},
        {"match": [n for n in names if n.endswith("bias")], "mean": bias, "std": 0.0},
    ]
    return [rule for rule in rules if rule["match"]]


def set_scales(recipe: Translation, network: nn.Module, wanted: Mapping[str, Scales], layer_decay: float = 1.0) -> None:
    """Set the keys of `optimizer` that give each parameter these multipliers."""
    usual, names = parameter_scales(network, Optimizer(layer_decay=layer_decay)), list(wanted)
    exempt = {name for name in names if not wanted[name].decay}
    if exempt != {name for name in names if not usual[name].decay}:
        recipe["optimizer.no_decay"] = covering(exempt, names)
    members: dict[tuple[str, float], set[str]] = {}
    for name, scales in wanted.items():
        for key, scale in (
            ("lr_scale", float(f"{scales.lr / usual[name].lr:.12g}")),
            ("decay_scale", scales.decay or 1),
        ):
            if scale != 1:
                members.setdefault((key, scale), set()).add(name)
    recipe["optimizer.rules"] = [{"match": covering(some, names), key: scale} for (key, scale), some in members.items()]
    recipe["optimizer.layer_decay"] = layer_decay


def covering(chosen: Collection[str], names: Collection[str]) -> list[str]:
    """Patterns that cover these of the names, and no others. Each is the one that covers most of what is left."""
    inside: dict[str, set[str]] = {}
    for name in names:
        for part in lineage(name):
            inside.setdefault(part, set()).add(name)
    left, covers = set(chosen), {}
    for pattern in dict.fromkeys(pattern for name in sorted(chosen) for pattern in _general_forms(name)):
        if (covered := set().union(*map(inside.__getitem__, matching(inside, pattern)))) <= left:
            covers[pattern] = covered
    patterns = []
    while left:
        exact = {} if any(left & covered for covered in covers.values()) else {name: {name} for name in sorted(left)}
        covers |= exact
        patterns.append(best := max(covers, key=lambda pattern: (len(covers[pattern] & left), -len(pattern))))
        left -= covers[best]
    return patterns


def _general_forms(name: str) -> Iterator[str]:
    for part in lineage(re.sub(r"\d+(?=\.)", "*", name)):
        yield part
        yield from (f"*.{part[found.end() :]}" for found in re.finditer(r"\.(?=\w)", part))
    yield from (f"*{word}*" for word in ("norm", "bn") if word in name)
