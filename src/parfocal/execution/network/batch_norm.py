"""BatchNorm over fixed groups of samples, so that it is the same function on every layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from parfocal.distributed.mesh import summed
from parfocal.kernels import synced_norm
from parfocal.kernels.forward import replace_forward
from parfocal.models.freeze import batch_norms


class NormGroups:
    """Calls each BatchNorm's own forward once per group of the rows that are passing through the network."""

    def __init__(self, norm_batch: int | None, across: Any) -> None:
        """`across` is the process group that holds one group of samples between them, if any."""
        self.norm_batch, self.across, self.groups = norm_batch, across, 1
        self.may_fuse = False
        """Whether a group that spans processes may take the fused kernels."""

    def wrap(self, network: nn.Module) -> None:
        for norm in batch_norms(network).values():
            replace_forward(norm, _in_groups, self, norm, norm.forward)

    def is_one_group(self) -> bool:
        return self.groups == 1 and self.across is None

    def set_rows(self, rows: int) -> None:
        self.groups = max(1, rows // self.norm_batch) if self.norm_batch else 1


def _in_groups(owner: NormGroups, norm: nn.Module, forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    if norm.training and owner.across is not None:
        with _SharedStatistics(owner.across, may_fuse=owner.may_fuse):
            return forward(features)
    if not norm.training or owner.groups == 1:
        return forward(features)
    # Chunks and not rows of `norm_batch`: some networks fold their tokens into the first axis.
    return torch.cat([forward(group) for group in features.chunk(owner.groups)])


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

    def __init__(self, group: Any, *, may_fuse: bool) -> None:
        super().__init__()
        self._group, self._may_fuse = group, may_fuse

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
        if self._may_fuse:
            return synced_norm.batch_norm(input, weight, bias, running_mean, running_var, momentum, eps, self._group)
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
