"""Giving a pretrained network's BatchNorm layers the statistics of new data, without changing its function.

Training normalises by the batch, and evaluation by the stored statistics. On new data the two differ, so the first
step would see other features than those that the head was fitted on. Folding the difference into each layer's weight
and bias makes the two modes agree, up to the noise of a batch.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.models.freeze import batch_norms

Moments = dict[str, Tensor]
"""For each layer, fp64 (3, channels): the count, the sum and the sum of squares of its inputs."""


@contextmanager
def measuring_norm_inputs(network: nn.Module) -> Iterator[Moments]:
    moments: Moments = {}

    def add(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        mean, variance = (part.cpu().double() for part in _mean_and_variance(args[0]))
        count = args[0].numel() // len(mean)
        moments[name] = moments.get(name, 0) + count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

    with ExitStack() as stack:
        for name, norm in batch_norms(network).items():
            if norm.track_running_stats and norm.affine and norm.weight.requires_grad and norm.bias.requires_grad:
                stack.enter_context(norm.register_forward_pre_hook(partial(add, name)))
        yield moments


@torch.no_grad()
def rebase_norms(network: nn.Module, parts: Iterable[Moments]) -> None:
    """`parts` were measured in evaluation mode, by one process each."""
    parts = list(parts)
    for name in dict.fromkeys(name for part in parts for name in part):
        norm: Any = network.get_submodule(name)
        count, total, squares = torch.stack([part[name] for part in parts if name in part]).sum(0)
        mean = total / count
        variance = (squares / count - mean**2).clamp_min(0)
        mean, variance = mean.to(norm.running_mean), variance.to(norm.running_var)
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias += slope * (mean - norm.running_mean)
        norm.weight.copy_(slope * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


def _mean_and_variance(values: Tensor) -> tuple[Tensor, Tensor]:
    if values.is_cpu:  # BatchNorm's own kernel, which is several times faster there
        return torch.batch_norm_update_stats(values, None, None, 0.0)
    variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
    return mean, variance
