"""PyTorch's and timm's optimizers, or a user's, set from the recipe and its schedules."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.optim import Lamb, Lars
from torch import Tensor

from parfocal.config.sections.fields import decided
from parfocal.config.sections.optimization import Optimizer
from parfocal.core.callables import import_callable
from parfocal.core.errors import BadInputError, first_line
from parfocal.optim.groups import Scales
from parfocal.optim.schedules import TimedSchedule

FUSABLE = ("sgd", "nesterov", "adam", "adamw")

USUAL_RATE: dict[str, float] = {
    "sgd": 0.05,
    "nesterov": 0.05,
    "adam": 1e-3,
    "adamw": 1e-3,
    "rmsprop": 1e-4,
    "lamb": 5e-3,
    "lars": 1.0,
}
USUAL_DECAY: dict[str, float] = dict.fromkeys(USUAL_RATE, 1e-4) | {"adam": 0.0, "adamw": 0.05, "lamb": 0.02}


def usual_rate(settings: Optimizer) -> float:
    """What `optimizer.lr=auto` starts from."""
    if not settings.is_users:
        return USUAL_RATE[settings.name]
    if (rate := _default_of(settings, "lr")) is None and settings.lr == "auto":
        raise BadInputError(f"optimizer.name: {settings.name} has no `lr` argument with a default. Set optimizer.lr.")
    return rate or USUAL_RATE["adamw"]


def usual_decay(settings: Optimizer) -> float:
    """What `optimizer.weight_decay=auto` is."""
    return (_default_of(settings, "weight_decay") or 0.0) if settings.is_users else USUAL_DECAY[settings.name]


@dataclass(frozen=True)
class Optimization:
    """All that decides how gradients become a step, on any layout."""

    settings: Optimizer
    scales: Mapping[str, Scales]
    lr_schedule: TimedSchedule
    decay_schedule: TimedSchedule

    def lr(self, step: int, scale: float = 1.0) -> float:
        return self.lr_schedule(decided(self.settings.lr) * scale, step)

    def weight_decay(self, step: int, scale: float = 1.0) -> float:
        return self.decay_schedule(decided(self.settings.weight_decay) * scale, step)

    def build(self, weights: Mapping[str, Tensor], *, fused: bool) -> torch.optim.Optimizer:
        """An optimizer over these of the trainable parameters, with one group for each pair of multipliers."""
        members: dict[Scales, list[Tensor]] = {}
        for name, weight in weights.items():
            members.setdefault(self.scales[name], []).append(weight)
        groups: list[dict[str, Any]] = [{"params": group, "scales": scales} for scales, group in members.items()]
        groups = groups or [{"params": [], "scales": Scales(1.0, 1.0)}]  # a pipeline stage may be wholly frozen
        settings, fusing = self.settings, fused or None
        match settings.name:
            case "sgd" | "nesterov":
                nesterov = settings.name == "nesterov" and settings.momentum > 0
                return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=nesterov, fused=fusing)
            case "adam":
                return torch.optim.Adam(groups, betas=settings.betas, eps=settings.eps, fused=fusing)
            case "adamw":
                return torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fusing)
            case "rmsprop":
                return torch.optim.RMSprop(groups, alpha=settings.alpha, eps=settings.eps, momentum=settings.momentum)
            case "lamb":  # its own clipping is off: it would see only one pipeline stage's gradients
                return Lamb(groups, betas=settings.betas, eps=settings.eps, max_grad_norm=None)
            case "lars":
                return Lars(groups, momentum=settings.momentum, trust_coeff=settings.trust, eps=settings.eps)
        return self._build_users(groups)

    def set_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.lr(step, group["scales"].lr)
            group["weight_decay"] = self.weight_decay(step, group["scales"].decay)

    def _build_users(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """It may split or reorder the groups. Their multipliers are then found again from their parameters."""
        settings, make = self.settings, _users_callable(self.settings)
        rate, decay = decided(settings.lr), decided(settings.weight_decay)
        scales_of = {weight: group["scales"] for group in groups for weight in group["params"]}
        for group in groups:
            scales = group.pop("scales")
            group |= {"lr": rate * scales.lr, "weight_decay": decay * scales.decay}
        peaks = {"lr": rate, "weight_decay": decay}
        takes = inspect.signature(make).parameters
        try:
            optimizer = make(groups, **{key: value for key, value in peaks.items() if key in takes}, **settings.args)
        except Exception as error:
            raise BadInputError(
                f"optimizer.name: {settings.name}(groups, **args) fails: {type(error).__name__}: {first_line(error)}"
            ) from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise BadInputError(
                f"optimizer.name: {settings.name} returned a {type(optimizer).__name__}, not a torch.optim.Optimizer."
            )
        for group in optimizer.param_groups:
            found = {scales_of.pop(weight, None) for weight in group["params"]}
            scales = group["scales"] = next(iter(found), None) or Scales(1.0, 1.0)
            if found and (found != {scales} or group.get("lr") != rate * scales.lr):
                raise BadInputError(
                    f"optimizer.name: {settings.name} merges the parameter groups or changes their `lr`, which the "
                    "schedule sets in every step. Leave them as they are, and give multipliers in optimizer.rules."
                )
        if scales_of:
            raise BadInputError(
                f"optimizer.name: {settings.name} leaves out some of the parameters. Name those in model.freeze."
            )
        return optimizer


def _users_callable(settings: Optimizer) -> Callable[..., Any]:
    return import_callable(settings.name, "optimizer.name")


def _default_of(settings: Optimizer, argument: str) -> float | None:
    default = getattr(inspect.signature(_users_callable(settings)).parameters.get(argument), "default", None)
    return float(default) if isinstance(default, int | float) else None
