"""The fast paths for a network that only computes outputs: frozen features, scores and predictions."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from parfocal.config.sections.execution import Execution
from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.kernels import class_token, conv_norm, cpu_convolution, cpu_linear
from parfocal.kernels.forward import replacements_undone
from parfocal.models.analysis.wiring import sole_readers
from parfocal.models.heads import Deployed
from parfocal.models.memory_format import choose_memory_format, is_channels_last


def speed_up(
    network: nn.Module, shape: tuple[int, int, int], settings: Execution, device: torch.device, *, is_constant: bool
) -> None:
    """For images of this shape, on a network that is on the device already. `is_constant`: no weight will change."""
    choose_memory_format(network, fast=is_channels_last(settings, device))
    if any(hasattr(module, QUANTIZERS) for module in network.modules()):  # a simulation must see the plain calls
        return
    inner = network.network if isinstance(network, Deployed) else network
    if settings.uses("class_token") and class_token.last_block(inner):
        class_token.keep_class_token(inner)
    if device.type == "cpu" and settings.uses("conv_norm"):
        readers = sole_readers(network, torch.zeros(2, *shape).contiguous(memory_format=torch.channels_last))
        conv_norm.fuse_norms(network, readers, conv_norm.Fusion(is_constant=is_constant))
    if device.type == "cpu" and settings.uses("cpu_convolution"):
        cpu_convolution.speed_up_convolutions(network)
    if device.type == "cpu" and settings.uses("cpu_linear") and cpu_linear.mkl_is_slow():
        cpu_linear.use_onednn(network)


@contextmanager
def sped_up(
    network: nn.Module, shape: tuple[int, int, int], settings: Execution, device: torch.device
) -> Iterator[None]:
    """For a while, as the network is yet to be trained."""
    with replacements_undone(network.modules()):
        speed_up(network, shape, settings, device, is_constant=False)
        yield
