"""BatchNorm's running statistics move once per step, toward the mean over all its groups."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.core.system.transfers import upload
from parfocal.distributed.mesh import Mesh, summed
from parfocal.models.freeze import batch_norms

_TINY = 2.0**-40
"""With this momentum, 1 − momentum rounds to 1, so a running statistic that starts at zero sums its batches."""
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    """While a step runs, the layers have stand-ins for their buffers, which take the sums and count the calls.

    A recomputation doubles both. The stand-ins are parts of two tensors, so the work does not grow with the layers.
    """

    def __init__(self, networks: Iterable[nn.Module], mesh: Mesh) -> None:
        norms = (norm for network in networks for norm in batch_norms(network).values())
        self._mesh = mesh
        self._track([norm for norm in norms if norm.running_mean is not None])

    def _track(self, norms: list[Any]) -> None:
        self._norms, layout, device = norms, self._mesh.layout, self._mesh.device
        self._groups = layout.batch_size // (layout.norm_batch or layout.batch_size)
        self._own = [([getattr(norm, name) for name in _BUFFERS], norm.momentum) for norm in norms]
        self._statistics = [buffer for buffers, _ in self._own for buffer in buffers[:2]]
        self._counters = [buffers[2] for buffers, _ in self._own]
        self._sizes = [len(buffer) for buffer in self._statistics]
        sizes = torch.tensor(self._sizes, dtype=torch.int64)
        self._norm_of_value = (torch.arange(len(sizes)) // 2).repeat_interleave(sizes).to(device)
        dtype = self._statistics[0].dtype if norms else torch.float32
        self._totals = torch.zeros(sum(self._sizes) + len(norms), dtype=dtype, device=device)
        self._sums, self._calls = self._totals.split([sum(self._sizes), len(norms)])
        # Counting on the host saves a kernel for each layer. The compiler fuses that kernel away.
        self._own_calls = torch.zeros(len(norms), dtype=dtype, device=device if layout.settings.compile else "cpu")
        # Through `data`, which parts them from each other in autograd's eyes.
        sums = [part.data for part in self._sums.split(self._sizes)]
        self._stand_ins = [
            ([*sums[2 * place : 2 * place + 2], calls.data], _TINY) for place, calls in enumerate(self._own_calls)
        ]
        # A momentum of None is PyTorch's plain mean over all batches, marked here by a negative share.
        shares = [-1.0 if norm.momentum is None else 1 - (1 - norm.momentum) ** self._groups for norm in norms]
        self._shares = torch.tensor(shares, dtype=dtype).to(device)[self._norm_of_value]

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Gather what the passes inside would do to the statistics, and leave them as they were."""
        if not all(norm.training for norm in self._norms):  # one that has been frozen since needs its statistics
            self._track([norm for norm in self._norms if norm.training])
        if not self._norms:
            yield
            return
        self._totals.zero_()
        self._own_calls.zero_()
        self._install(self._stand_ins)
        try:
            yield
        finally:
            self._install(self._own)
        self._calls.copy_(upload(self._own_calls, self._mesh.device))
        summed(self._totals, self._mesh.replicas)

    def commit(self, finite: Tensor) -> None:
        if not self._norms:
            return
        before, calls, shares = torch.cat(self._statistics), self._calls * finite, self._shares
        if any(momentum is None for _, momentum in self._own):
            plain = self._groups / (torch.stack(self._counters) + self._groups)
            shares = shares.where(shares >= 0, plain[self._norm_of_value].to(shares.dtype))
        means = self._sums / (calls * _TINY)[self._norm_of_value]
        has_moved = calls > 0
        after = before.lerp(means, shares).where(has_moved[self._norm_of_value], before)
        torch._foreach_copy_(self._statistics, list(after.split(self._sizes)))
        torch._foreach_add_(self._counters, list(has_moved.long().unbind()), alpha=self._groups)

    def _install(self, parts: Sequence[tuple[list[Tensor], float | None]]) -> None:
        for norm, (buffers, momentum) in zip(self._norms, parts, strict=True):
            norm._buffers.update(zip(_BUFFERS, buffers, strict=True))
            norm.momentum = momentum
