"""On a CPU, the backward pass of a strided 1×1 convolution of few channels segfaults. Striding first is equal."""

from typing import Any

from torch import Tensor, nn

from parfocal.kernels.forward import replace_forward

_WIDEST_VECTOR = 16


def stride_first(network: nn.Module) -> None:
    for module in network.modules():
        if (
            type(module) is nn.Conv2d
            and "_conv_forward" not in vars(module)
            and (module.kernel_size, module.padding) == ((1, 1), (0, 0))
            and module.stride != (1, 1)
            and module.in_channels % _WIDEST_VECTOR
        ):
            replace_forward(module, _convolve, module.stride, module.groups, method="_conv_forward")


def _convolve(stride: Any, groups: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.conv2d(input[..., :: stride[0], :: stride[1]], weight, bias, groups=groups)
