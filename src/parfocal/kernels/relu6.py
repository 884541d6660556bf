"""A ReLU6 that keeps no copy of its input, as its output tells as well where it has clipped."""

from typing import Any

import torch
from torch import Tensor, nn

from parfocal.kernels.forward import replace_forward
from parfocal.models.stock import is_exactly


def keep_no_copy(network: nn.Module) -> None:
    for module in network.modules():
        if is_exactly(module, nn.ReLU6) and module.inplace:
            replace_forward(module, _Relu6.apply)


class _Relu6(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.mark_dirty(values.clamp_(0, 6))
        context.save_for_backward(values)
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, 0, 6)  # type: ignore[no-any-return]
