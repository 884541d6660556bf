"""PyTorch's and timm's optimizers, set from the recipe and its schedules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.optim import Lamb, Lars
from torch import Tensor

from parfocal.config.sections.fields import decided
from parfocal.config.sections.optimization import Optimizer, OptimizerName
from parfocal.optim.groups import Scales
from parfocal.optim.schedules import TimedSchedule

FUSABLE = ("sgd", "nesterov", "adam", "adamw")

USUAL_RATE: dict[OptimizerName, float] = {
    "sgd": 0.05,
    "nesterov": 0.05,
    "adam": 1e-3,
    "adamw": 1e-3,
    "rmsprop": 1e-4,
    "lamb": 5e-3,
    "lars": 1.0,
}
USUAL_DECAY: dict[OptimizerName, float] = dict.fromkeys(USUAL_RATE, 1e-4) | {"adam": 0.0, "adamw": 0.05, "lamb": 0.02}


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

    def set_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.lr(step, group["scales"].lr)
            group["weight_decay"] = self.weight_decay(step, group["scales"].decay)
