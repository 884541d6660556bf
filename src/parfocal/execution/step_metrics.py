"""Sums of what the steps report, kept on the device until someone asks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parfocal.distributed.mesh import Mesh, summed


class StepSums:
    """The loss and the task's statistics of one step, summed over micro-batches and then over processes."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sums: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] | None = None
        self._dtype = torch.float32

    def clear(self) -> None:
        self._sums = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            value = value.detach().to(torch.promote_types(value.dtype, torch.float32))
            self._sums[name] = self._sums[name] + value if name in self._sums else value

    def reduced(self) -> dict[str, Tensor]:
        mesh = self._mesh
        if mesh.everyone is None:
            return self._sums
        if self._shapes is None:  # only the last stage has seen them
            seen = mesh.process_group.gather({name: (value.shape, value.dtype) for name, value in self._sums.items()})[
                -1
            ]
            self._shapes, self._dtype = {name: shape for name, (shape, _) in seen.items()}, seen["loss"][1]
        own = [self._sums.get(name, torch.zeros(shape, device=mesh.device)) for name, shape in self._shapes.items()]
        flat = summed(torch.cat([value.to(self._dtype).flatten() for value in own]), mesh.everyone)
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}


@dataclass(frozen=True)
class Reading:
    means: dict[str, float]
    """Over the applied steps since the last reading."""
    skipped: int
    """Steps since then that were not applied, because their gradients were not finite."""
    failing: int
    """How many of the latest steps in a row have failed, other than while the loss scale backs off."""


class MetricSums:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._names: list[str] = []
        self._totals: Tensor | None = None
        self.failing = torch.zeros((), device=device)

    def add(self, metrics: Mapping[str, Tensor], finite: Tensor, failed: Tensor) -> None:
        self._names = list(metrics)
        values = torch.stack([value.float() for value in metrics.values()]).where(finite, 0)
        values = torch.cat([values, torch.stack([finite, ~finite]).float()])
        self._totals = values if self._totals is None else self._totals + values
        self.failing = (self.failing + 1) * failed

    def take(self) -> Reading:
        """Read from the device, and start anew."""
        *sums, applied, skipped = [0, 0] if self._totals is None else self._totals.tolist()
        self._totals = None
        means = {name: total / applied for name, total in zip(self._names, sums, strict=True)} if applied else {}
        return Reading(means, int(skipped), int(self.failing))

    def state(self) -> dict[str, object]:
        return {"names": self._names, "totals": None if self._totals is None else self._totals.tolist()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._names = state["names"]
        self._totals = None if state["totals"] is None else torch.tensor(state["totals"], device=self._device)
