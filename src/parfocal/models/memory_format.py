"""Channels-last tensors, for the networks that can take them."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from parfocal.config.sections.execution import Execution
from parfocal.core.contracts import first_tensor
from parfocal.core.seeding import borrowed_globals
from parfocal.models.analysis.profile import buffers_kept

_ROUNDING = 1e-3
_PLAIN = "parfocal_needs_contiguous_tensors"


def settle_memory_format(network: nn.Module, shape: tuple[int, int, int]) -> None:
    """A network that fails on channels-last tensors, as `x.view` does, or computes something else, gets plain ones."""
    images = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        plain = first_tensor(network.eval()(images.clone()))
        if not images.is_meta and not _takes_channels_last(network, images, plain):
            choose_memory_format(network, fast=False)


def is_channels_last(settings: Execution, device: torch.device) -> bool:
    """Not on MPS, where BatchNorm and pooling have been wrong for it in silence (pytorch#174345, #175189)."""
    return settings.uses("channels_last") and device.type != "mps"


def choose_memory_format(network: nn.Module, *, fast: bool) -> None:
    """Batches arrive channels-last. Unless `fast`, the network gets them converted and keeps plain weights."""
    if fast:
        to_channels_last(network)
    elif not hasattr(network, _PLAIN):
        setattr(network, _PLAIN, True)
        network.register_forward_pre_hook(_made_contiguous, with_kwargs=True)


def to_channels_last(network: nn.Module) -> None:
    if any(hasattr(module, _PLAIN) for module in network.modules()):
        return
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter) and module.weight.ndim == 4:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


def to_contiguous(network: nn.Module) -> None:
    """After a pass with the fast paths, as FSDP takes no other weights."""
    for weight in network.parameters():
        weight.data = weight.data.contiguous()


def _takes_channels_last(network: nn.Module, images: Tensor, plain: Tensor) -> bool:
    before = [(weight, weight.data) for weight in network.parameters()]
    images = images.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    try:
        to_channels_last(network)
        with borrowed_globals(), buffers_kept(network):
            apart = (first_tensor(network(images.clone())) - plain).norm()
            network.train()(images)
        return bool(apart <= _ROUNDING * plain.norm())
    except Exception:  # a failure that plain tensors share is explained later
        return False
    finally:
        network.eval()
        for weight, data in before:
            weight.data = data


def _made_contiguous(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def plain(value: Any) -> Any:
        # With one channel, `contiguous` would change nothing.
        return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor | fx.Proxy) else value

    return tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()}
