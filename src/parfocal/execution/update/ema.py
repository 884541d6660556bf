"""Moving an EMA model, such as a weight average, toward the trained network."""

from collections.abc import Mapping

import torch
from torch import Tensor

from parfocal.core.contracts import EmaModel
from parfocal.distributed.shards import local
from parfocal.execution.network.placement import PlacedNetwork


class EmaUpdater:
    """Both networks are laid out alike, so each process moves its own part."""

    def __init__(
        self, ema_model: EmaModel, placed: PlacedNetwork, trained: PlacedNetwork, masters: Mapping[str, Tensor]
    ) -> None:
        self._ema_model, self._placed = ema_model, placed
        self._averaged = [
            (placed.weights[name], masters.get(name, weight))
            for name, weight in trained.weights.items()
            if weight.requires_grad
        ]
        self._copied: list[tuple[Tensor, Tensor]] = []
        stored = trained.network.state_dict().keys()
        for name, buffer in trained.network.named_buffers():
            is_averaged = ema_model.buffers == "average" and name.endswith(("running_mean", "running_var"))
            if name in stored and ema_model.buffers != "own":
                (self._averaged if is_averaged else self._copied).append((placed.network.get_buffer(name), buffer))

    def move(self, step: int, finite: Tensor | None) -> None:
        """`finite` is given where only the device knows whether the step was applied."""
        self._placed.reshard()  # or its next pass would use the weights that it gathered before
        if self._averaged:
            own = [local(tensor) for tensor, _ in self._averaged]
            sources = [local(source).to(tensor.dtype) for tensor, source in self._averaged]
            share = 1 - self._ema_model.decay(step)
            if finite is None:
                torch._foreach_lerp_(own, sources, share)
            else:
                moves = torch._foreach_sub(sources, own)
                torch._foreach_mul_(moves, finite * share)
                torch._foreach_add_(own, moves)
        if self._copied:
            torch._foreach_copy_([tensor for tensor, _ in self._copied], [source for _, source in self._copied])
