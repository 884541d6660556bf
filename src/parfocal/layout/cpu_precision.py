"""Whether `execution.precision=auto` is bf16 on this CPU."""

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from parfocal.config.recipe import Recipe
from parfocal.config.sections.execution import Execution, Half
from parfocal.models.analysis.profile import NetworkProfile
from parfocal.models.analysis.stock import is_unchanged

_FEWEST_MACS = 3e9
"""In a step's layers. With fewer, the casts cost more than the products gain."""


def has_bf16_instructions() -> bool:
    """oneDNN also takes bf16 without them, and is then slower than in fp32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def gains_from_bf16(recipe: Recipe, network: nn.Module, profile: NetworkProfile) -> bool:
    """Only for layers that are known to be faster in it. oneDNN takes 20 to 90 times as long for some others."""
    settings, modules = recipe.execution, list(network.modules())
    is_usual = settings.half == Half() and not settings.compile
    return (
        has_bf16_instructions()
        and is_usual
        and not (recipe.train.is_of_first_release or recipe.quantization)
        and profile.macs.total() * recipe.train.batch >= _FEWEST_MACS
        and all(map(is_unchanged, modules))
        and all(_is_fast(module, settings) for module in modules if isinstance(module, _ConvNd))
    )


def _is_fast(conv: _ConvNd, settings: Execution) -> bool:
    if type(conv) is not nn.Conv2d or conv.dilation != (1, 1) or isinstance(conv.padding, str):
        return False
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels
    return conv.groups == 1 or (is_depthwise and settings.uses("cpu_convolution"))
