"""Signs that the teacher has stopped telling images apart."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_UNIFORM_ENTROPY = 0.99
_DOMINANT_SHARE = 0.9
_READINGS_IN_A_ROW = 3
_ADVICE = {
    "uniform": (
        "DINO has collapsed to uniform: the teacher gives every prototype the same chance, so there is nothing to "
        "learn. Try a lower dino.teacher_temperature (0.04), a higher dino.teacher_momentum, or a lower optimizer.lr."
    ),
    "one prototype": (
        "DINO has collapsed to one prototype: the teacher gives the same answer for every image. Try a lower "
        "dino.center_momentum (0.9), a higher dino.teacher_temperature, or a larger train.batch_size."
    ),
}


def teacher_sums(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """From the teacher's raw outputs and its targets, both (2, samples, prototypes): sums over the samples."""
    return {
        "teacher_outputs": outputs.mean(0).sum(0),
        "teacher_squares": outputs.square().mean((0, 2)).sum(),
        "teacher_targets": targets.mean(0).sum(0),
        "teacher_entropy": torch.special.entr(targets).sum() / 2,
    }


def collapse_metrics(means: Mapping[str, Tensor], bottleneck: int) -> dict[str, Tensor]:
    """Each lies between 0 and about 1."""
    variance = (means["teacher_squares"] - means["teacher_outputs"].square().mean()).clamp_min(0)
    return {
        "teacher_entropy": means["teacher_entropy"] / math.log(max(2, len(means["teacher_targets"]))),
        "top_prototype": means["teacher_targets"].max(),
        # The outputs are a unit vector's cosines with the prototypes, so this is about that vector's deviation.
        "feature_spread": (variance * bottleneck).sqrt(),
    }


@dataclass
class CollapseWatch:
    """A healthy run starts out looking collapsed, first to one prototype and then to uniform. So it gets time."""

    from_step: int
    _streaks: dict[str, int] = field(default_factory=dict)

    def warnings(self, step: int, metrics: Mapping[str, float]) -> list[str]:
        if step < self.from_step or "teacher_entropy" not in metrics:
            return []
        signs = {
            "uniform": metrics["teacher_entropy"] > _UNIFORM_ENTROPY,
            "one prototype": metrics["top_prototype"] > _DOMINANT_SHARE,
        }
        self._streaks = {kind: (self._streaks.get(kind, 0) + 1) * seen for kind, seen in signs.items()}
        return [_ADVICE[kind] for kind, streak in self._streaks.items() if streak == _READINGS_IN_A_ROW]
