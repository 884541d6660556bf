"""How far one set of tensors is from another, tensor by tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

LIMITS = {"fp64": 1e-5, "fp32": 1e-4, "fp16": 1e-2, "bf16": 4e-2}

_FLOOR = 1e-3
"""Of the typical element. Without it, a tensor whose true gradient is zero would compare noise with noise."""


@dataclass(frozen=True)
class Difference:
    name: str
    kind: str
    """`loss`, `gradient`, `update`, `optimizer state`, `buffer`, the task's `state`, or the name of an EMA model."""
    error: float
    step: int


def errors(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], slack: Mapping[str, float] | None = None
) -> dict[str, float]:
    """‖a − e‖ / (‖e‖ + floor · rms · √n) for each expected tensor. A missing one is zero, and NaN is infinitely wrong.

    `slack` is the part of each distance that storing the result in its own type explains.
    """
    count = sum(tensor.numel() for tensor in expected.values())
    rms = math.sqrt(sum(_norm(tensor) ** 2 for tensor in expected.values()) / max(1, count))
    found = {}
    for name, tensor in expected.items():
        distance = _norm(actual[name].double() - tensor if name in actual else tensor)
        scale = _norm(tensor) + _FLOOR * rms * math.sqrt(tensor.numel())
        excess = distance - (slack or {}).get(name, 0.0)
        found[name] = 0.0 if excess <= 0 else excess / scale if math.isfinite(excess) and scale > 0 else math.inf
    return found


def change_errors(
    before: Mapping[str, Tensor], actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], stored_as: torch.dtype
) -> dict[str, float]:
    """The errors of the changes from `before`. A change cannot be known beyond the last digit of its value."""
    floats = {name: tensor for name, tensor in expected.items() if tensor.is_floating_point()}
    found = errors(
        {name: _change(before[name], actual[name]) for name in floats},
        {name: _change(before[name], tensor) for name, tensor in floats.items()},
        {name: torch.finfo(stored_as).eps * _norm(tensor.nan_to_num(0, 0, 0)) for name, tensor in floats.items()},
    )
    return found | {
        name: float(not torch.equal(actual[name], expected[name])) for name in expected.keys() - floats.keys()
    }


def _change(before: Tensor, after: Tensor) -> Tensor:
    return (after.double() - before).masked_fill(after == before, 0)  # a mask of −inf does not change


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())
