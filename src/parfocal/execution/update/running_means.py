"""Moving a network's running means once per step, alike on all replicas."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from parfocal.distributed.mesh import Mesh, summed
from parfocal.models.layers.running_means import RunningMean, moving_means


class RunningMeans:
    """A recomputation doubles both a sum and its count."""

    def __init__(self, network: nn.Module, mesh: Mesh) -> None:
        self._network, self._replicas = network, mesh.replicas
        self._has_any = any(isinstance(module, RunningMean) for module in network.modules())
        self._proposed: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        means = moving_means(self._network) if self._has_any else []
        for mean in means:
            mean.total, mean.count = torch.zeros_like(mean.value), 0
        try:
            yield
            own = [
                torch.cat([mean.total.flatten(), mean.total.new_full((1,), mean.count)])
                for mean in means
                if mean.total is not None
            ]
        finally:
            for mean in means:
                mean.total = None
        parts = summed(torch.cat(own), self._replicas).split([len(part) for part in own]) if own else ()
        self._proposed = [
            (mean.value, mean.value.lerp((part[:-1] / part[-1]).view_as(mean.value), mean.share))
            for mean, part in zip(means, parts, strict=True)
        ]

    def commit(self, finite: Tensor) -> None:
        for value, proposed in self._proposed:
            value.copy_(proposed.where(finite & proposed.isfinite(), value))  # 0 / 0 where nothing was added
