"""BatchNorm over fixed groups of samples, so that it is the same function on every layout."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from parfocal.distributed.mesh import Mesh, summed
from parfocal.kernels.forward import replace_forward
from parfocal.models.freeze import batch_norms

_TINY = 2.0**-40
"""With this momentum, 1 − momentum rounds to 1, so a running statistic that starts at zero sums its batches."""


class NormGroups:
    """Calls each BatchNorm's own forward once per group of the rows that are passing through the network."""

    def __init__(self, norm_batch: int | None, across: Any) -> None:
        """`across` is the process group that holds one group of samples between them, if any."""
        self.norm_batch, self.across, self.groups = norm_batch, across, 1

    def wrap(self, network: nn.Module) -> None:
        for norm in batch_norms(network).values():
            replace_forward(norm, _in_groups, self, norm, norm.forward)

    def set_rows(self, rows: int) -> None:
        self.groups = max(1, rows // self.norm_batch) if self.norm_batch else 1


def _in_groups(owner: NormGroups, norm: nn.Module, forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    if norm.training and owner.across is not None:
        with _SharedStatistics(owner.across):
            return forward(features)
    if not norm.training or owner.groups == 1:
        return forward(features)
    # Chunks and not rows of `norm_batch`: some networks fold their tokens into the first axis.
    return torch.cat([forward(group) for group in features.chunk(owner.groups)])


class RunningStatistics:
    """Moves the running statistics once per step, toward the mean over all its groups.

    While a step runs, the buffers hold sums and `num_batches_tracked` their count. A recomputation doubles both.
    """

    def __init__(self, networks: Iterable[nn.Module], mesh: Mesh) -> None:
        norms = (norm for network in networks for norm in batch_norms(network).values())
        self._mesh = mesh
        self._track([norm for norm in norms if norm.running_mean is not None])

    def _track(self, norms: list[Any]) -> None:
        self._norms, mesh = norms, self._mesh
        self._groups = mesh.layout.batch_size // (mesh.layout.norm_batch or mesh.layout.batch_size)
        self._momenta = [norm.momentum for norm in self._norms]
        self._statistics = [buffer for norm in self._norms for buffer in (norm.running_mean, norm.running_var)]
        self._counters = [norm.num_batches_tracked for norm in self._norms]
        self._sizes = [len(buffer) for buffer in self._statistics]
        self._norm_of_value = (
            (torch.arange(len(self._sizes)) // 2)
            .repeat_interleave(torch.tensor(self._sizes, dtype=torch.int64))
            .to(mesh.device)
        )
        # A momentum of None is PyTorch's plain mean over all batches, marked here by a negative share.
        shares = [-1.0 if momentum is None else 1 - (1 - momentum) ** self._groups for momentum in self._momenta]
        self._shares = torch.tensor(shares).to(mesh.device)
        self._proposed: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Gather what the passes inside would do to the statistics, and leave them as they were."""
        if not all(norm.training for norm in self._norms):  # one that has been frozen since needs its statistics
            self._track([norm for norm in self._norms if norm.training])
        if not self._norms:
            yield
            return
        before, tracked = torch.cat(self._statistics), torch.stack(self._counters)
        torch._foreach_zero_(self._statistics)
        torch._foreach_zero_(self._counters)
        for norm in self._norms:
            norm.momentum = _TINY
        try:
            yield
            sums = summed(
                torch.cat([*self._statistics, torch.stack(self._counters).to(before.dtype)]), self._mesh.replicas
            )
        finally:
            for norm, momentum in zip(self._norms, self._momenta, strict=True):
                norm.momentum = momentum
            self._write(before, tracked)
        sums, calls = sums[: len(before)], sums[len(before) :]
        means = sums / _TINY / calls.clamp_min(1)[self._norm_of_value]
        shares = torch.where(self._shares < 0, self._groups / (tracked + self._groups), self._shares) * (calls > 0)
        self._proposed = (
            before.lerp(means, shares[self._norm_of_value].to(before.dtype)),
            tracked + self._groups * (calls > 0),
        )

    def commit(self, finite: Tensor) -> None:
        if self._proposed is not None:
            values, tracked = self._proposed
            self._write(
                values.where(finite, torch.cat(self._statistics)), tracked.where(finite, torch.stack(self._counters))
            )

    def _write(self, values: Tensor, tracked: Tensor) -> None:
        torch._foreach_copy_(self._statistics, list(values.split(self._sizes)))
        torch._foreach_copy_(self._counters, list(tracked.unbind()))


class _SumOverGroup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        return summed(tensor.clone(), group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient.contiguous().clone(), context.group), None


class _SharedStatistics(TorchFunctionMode):
    """One group over several processes. `SyncBatchNorm` would refuse CPU tensors and drop timm's fused activations."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is functional.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        features = input.to(torch.promote_types(input.dtype, torch.float32))
        axes, by_channel = [0, *range(2, input.ndim)], (-1, *[1] * (input.ndim - 2))
        count = input.numel() // input.shape[1] * self._group.size()
        mean = _SumOverGroup.apply(features.sum(axes), self._group) / count
        centred = features - mean.view(by_channel)
        variance = _SumOverGroup.apply(centred.square().sum(axes), self._group) / count
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        output: Tensor = centred * scale.view(by_channel) + (0 if bias is None else bias.view(by_channel))
        return output.to(input.dtype)
