"""Channels-last tensors, for the networks that can take them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_WIDEST_VECTOR = 16
_PLAIN = "parfocal_needs_contiguous_tensors"


def settle_memory_format(network: nn.Module, shape: tuple[int, int, int]) -> None:
    """Batches arrive channels-last. A network that fails on those, as `x.view` does, gets them converted."""
    channels, *size = shape
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(2, *size, channels).permute(0, 3, 1, 2))
    except RuntimeError:
        setattr(network, _PLAIN, True)
        network.register_forward_pre_hook(_made_contiguous)


def to_channels_last(network: nn.Module) -> None:
    if any(hasattr(module, _PLAIN) for module in network.modules()):
        return
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter) and module.weight.ndim == 4:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


def avoid_strided_pointwise(network: nn.Module, device: torch.device) -> None:
    """On a CPU, the backward pass of a strided 1×1 convolution of few channels segfaults. Striding first is equal."""
    for module in network.modules() if device.type == "cpu" else ():
        if (
            type(module) is nn.Conv2d
            and (module.kernel_size, module.padding) == ((1, 1), (0, 0))
            and module.stride != (1, 1)
            and module.in_channels % _WIDEST_VECTOR
        ):
            module._conv_forward = partial(_stride_first, module.stride, module.groups)  # type: ignore[method-assign]


def _stride_first(stride: Any, groups: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.conv2d(input[..., :: stride[0], :: stride[1]], weight, bias, groups=groups)


def _made_contiguous(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return args[0].clone(memory_format=torch.contiguous_format)  # with one channel, `contiguous` would change nothing
