"""Half precision on a CPU that has no instructions for it, where PyTorch's own kernels are many times slower than fp32.

The operands and the result are rounded to half and the sums are fp32, as on a GPU.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import is_exactly


def is_slow(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype.itemsize != 2:
        return False
    native = f"_is_mkldnn_{'fp16' if dtype == torch.float16 else 'bf16'}_supported"
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, native)())


def compute_in_fp32(network: nn.Module) -> None:
    for module in network.modules():
        if is_exactly(module, nn.Conv2d):
            replace_forward(module, _widened, module._conv_forward, method="_conv_forward")
        elif is_exactly(module, nn.Linear):
            replace_forward(module, _linear, module)


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    return _widened(functional.linear, input, module.weight, module.bias)


def _widened(function: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if dtype.itemsize > 2:
        return function(input, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return function(*(None if one is None else one.to(dtype).float() for one in (input, weight, bias))).to(dtype)
