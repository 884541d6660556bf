"""Sums of what the steps report, kept on the device until someone asks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parfocal.core.system.transfers import download
from parfocal.distributed.mesh import Mesh, summed

_MOST_UNREAD = 1000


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
    loss_scale: float = 1.0


class MetricSums:
    """A step only leaves its scalars here. They are fetched all at once, and added up on the host."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._totals: list[float] | None = None
        self._failing = 0
        self._unread: list[list[Tensor]] = []

    def add(self, metrics: Mapping[str, Tensor], finite: Tensor, excused: Tensor | None) -> None:
        """A step that is not `finite` has failed, unless it is `excused`."""
        if len(self._unread) >= _MOST_UNREAD or list(metrics) != self._names:
            self._fetch()
        self._names = list(metrics)
        values = torch.stack([value.detach().float() for value in metrics.values()])  # a copy, as a task's state moves
        self._unread.append([values, finite, finite if excused is None else excused])

    @property
    def failing(self) -> int:
        self._fetch()
        return self._failing

    def take(self) -> Reading:
        """Read from the device, and start anew."""
        return self.ask()()

    def ask(self) -> Callable[[], Reading]:
        """The same, for later. Steps may be added meanwhile, which are for the next reading."""
        rows = self._sent_for()

        def reading() -> Reading:
            self._add_up(rows())
            *sums, applied, skipped = self._totals or [0, 0]
            self._totals = None
            means = {name: total / applied for name, total in zip(self._names, sums, strict=True)} if applied else {}
            return Reading(means, int(skipped), self._failing)

        return reading

    def state(self) -> dict[str, object]:
        self._fetch()
        return {"names": self._names, "totals": self._totals}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._names, self._totals = state["names"], state["totals"]

    def _fetch(self) -> None:
        self._add_up(self._sent_for()())

    def _sent_for(self) -> Callable[[], Tensor]:
        """A row for each unread step."""
        columns = [torch.stack(column).float() for column in zip(*self._unread, strict=True)]
        self._unread = []
        return download(torch.column_stack(columns) if columns else torch.empty(0, device="cpu"))

    def _add_up(self, rows: Tensor) -> None:
        for *values, finite, excused in rows.tolist():
            step = [value if finite else 0.0 for value in values] + [finite, 1 - finite]
            self._totals = step if self._totals is None else [a + b for a, b in zip(self._totals, step, strict=True)]
            self._failing = 0 if finite or excused else self._failing + 1
