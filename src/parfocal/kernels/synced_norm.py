"""BatchNorm over several processes with one collective each way, which keeps no more than PyTorch's own.

On CUDA it runs the fused kernels of `SyncBatchNorm`. That class itself waits for the device to learn which processes
had no samples. Here all have equally many.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


def has_kernels(features: Tensor) -> bool:
    return features.is_cuda


def batch_norm(features: Tensor, *arguments: Any) -> Tensor:
    """The arguments are weight, bias, running mean and variance, momentum, epsilon and the process group."""
    return _SyncedNorm.apply(_dense(features), *arguments)  # type: ignore[no-any-return]


class _SyncedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
        group: Any,
    ) -> Tensor:
        context.kernels = kernels = torch if has_kernels(features) else _Portable
        own = torch.stack(kernels.batch_norm_stats(features, eps))
        everyones = own.new_zeros(2, group.size(), features.shape[1])
        everyones[:, group.rank()] = own
        dist.all_reduce(everyones, group=group)
        counts = own.new_full((group.size(),), features.numel() // features.shape[1])
        # Without running statistics the kernel would want the counts in the features' type, which may be too narrow.
        running: Any = (running_mean, running_var) if running_mean is not None else torch.zeros_like(own)
        mean, inverse_deviation = kernels.batch_norm_gather_stats_with_counts(
            features, everyones[0], everyones[1], running[0], running[1], momentum, eps, counts
        )
        context.save_for_backward(features, mean, inverse_deviation, weight)
        context.group = group
        return kernels.batch_norm_elemt(features, weight, bias, mean, inverse_deviation, eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, mean, inverse_deviation, weight = context.saved_tensors
        wanted, group, of_features = context.needs_input_grad[:3], context.group, None
        shared = _dense(gradient), features, mean, inverse_deviation, weight
        *sums, of_weight, of_bias = context.kernels.batch_norm_backward_reduce(*shared, *wanted)
        if wanted[0]:
            dist.all_reduce(both := torch.cat(sums), group=group)
            counts = both.new_full((group.size(),), features.numel() // features.shape[1], dtype=torch.int32)
            of_features = context.kernels.batch_norm_backward_elemt(*shared, *both.chunk(2), counts)
        return of_features, of_weight if wanted[1] else None, of_bias if wanted[2] else None, *[None] * 5


class _Portable:
    """CUDA's five kernels, from operators that every device has. `inverse` is 1 / √(variance + ε)."""

    @staticmethod
    def batch_norm_stats(features: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        return mean, (variance + eps).rsqrt()

    @staticmethod
    def batch_norm_gather_stats_with_counts(
        _: Tensor,
        means: Tensor,
        inverses: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        momentum: float,
        eps: float,
        counts: Tensor,
    ) -> tuple[Tensor, Tensor]:
        mean, total = means.mean(0), counts.sum()
        padded_variance = (inverses**-2 + (means - mean).square()).mean(0)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_((padded_variance - eps).clamp_min(0) * total / (total - 1), momentum)
        return mean, padded_variance.rsqrt()

    @staticmethod
    def batch_norm_elemt(
        features: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor, eps: float
    ) -> Tensor:
        slope = inverse if weight is None else inverse * weight
        return functional.batch_norm(features, mean, torch.full_like(mean, 1 - eps), slope, bias, eps=eps)

    @staticmethod
    def batch_norm_backward_reduce(
        gradient: Tensor, features: Tensor, mean: Tensor, inverse: Tensor, *_: object
    ) -> tuple[Tensor, ...]:
        """Σ gradient, Σ gradient × (features − mean), and the gradients of weight and bias."""
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, features, torch.ones_like(mean), None, None, mean, inverse, True, 0.0, [False, True, True]
        )
        return of_bias, of_weight / inverse, of_weight, of_bias

    @staticmethod
    def batch_norm_backward_elemt(
        gradient: Tensor,
        features: Tensor,
        mean: Tensor,
        inverse: Tensor,
        weight: Tensor | None,
        total: Tensor,
        centred_total: Tensor,
        counts: Tensor,
    ) -> Tensor:
        slope = inverse if weight is None else inverse * weight
        share = -slope / counts.sum()
        through_statistics = _Portable.batch_norm_elemt(
            features, share * centred_total, share * total, mean, inverse.square(), 0.5
        )
        return through_statistics.addcmul_(gradient, slope.view(-1, *[1] * (features.ndim - 2)))


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous(memory_format=torch.channels_last) else tensor.contiguous()
