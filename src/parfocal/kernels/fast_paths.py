"""Faster ways to compute what a network's modules do. `align` compares them with the plain ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.patterns import is_inside
from parfocal.kernels import class_token, cpu_convolution, cpu_half, cpu_linear
from parfocal.models.stock import is_exactly


def tune(
    network: nn.Module,
    device: torch.device,
    cuts: Sequence[str] = (),
    *,
    dtype: torch.dtype = torch.float32,
    compiled: bool = False,
) -> None:
    if hasattr(network, QUANTIZERS):  # the simulation must see the plain calls
        return
    if (block := class_token.last_block(network)) and not any(is_inside(cut, block) and cut != block for cut in cuts):
        class_token.keep_class_token(network.get_submodule(block))
    if compiled:
        return
    for module in network.modules():
        if is_exactly(module, nn.ReLU6) and module.inplace:
            module.forward = _Relu6.apply  # type: ignore[method-assign]
    if cpu_half.is_slow(device, dtype):
        cpu_half.compute_in_fp32(network)
    if device.type == "cpu" and dtype == torch.float32:
        if cpu_convolution.gains_here():
            cpu_convolution.use_patch_gradients(network)
        if cpu_linear.mkl_is_slow():
            cpu_linear.use_onednn(network)


class _Relu6(torch.autograd.Function):
    """PyTorch's keeps a copy of its input, though the output tells as well where it has clipped."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.mark_dirty(values.clamp_(0, 6))
        context.save_for_backward(values)
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, 0, 6)  # type: ignore[no-any-return]
