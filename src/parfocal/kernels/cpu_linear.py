"""Linear layers through oneDNN on AMD's CPUs with AVX-512, where MKL reaches half of its rate."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import are_plain, is_exactly

_FEWEST_ROWS = 128
"""With fewer, packing the weight costs more than is gained."""
_FEWEST_PRODUCTS = 1 << 23
"""With fewer, so does the call."""


@cache
def has_onednn() -> bool:
    """With its fused operators. On Arm they have not been tried."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def mkl_is_slow() -> bool:
    about = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (about.read_text() if about.exists() else platform.processor())
    return is_amd and has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(rows: Tensor, columns: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` of two matrices, by the faster library unless a gradient is needed, as of a gradient."""
    if rows.dtype == torch.float32 and mkl_is_slow() and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(rows, columns, bias, "none", [], "")  # type: ignore[no-any-return]
    return functional.linear(rows, columns, bias)


def use_onednn(network: nn.Module) -> None:
    for module in network.modules():
        if is_exactly(module, nn.Linear):
            replace_forward(module, _linear, module)


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    is_plain = input.dtype == torch.float32 and are_plain(input, module.weight) and not torch.is_autocast_enabled("cpu")
    is_large = input.numel() >= max(_FEWEST_ROWS * module.in_features, _FEWEST_PRODUCTS / max(1, module.out_features))
    if not (is_plain and is_large):
        return functional.linear(input, module.weight, module.bias)
    return _Linear.apply(input, module.weight, module.bias)  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input if weight.requires_grad else None, weight)
        return product(input, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), wanted = context.saved_tensors, context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            product(gradient, weight.T) if wanted[0] else None,
            _weight_gradient(rows, input.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def _weight_gradient(gradient: Tensor, input: Tensor) -> Tensor:
    """oneDNN copies a first operand that is transposed, so that is the narrower one."""
    return product(gradient.T, input.T) if gradient.shape[1] <= input.shape[1] else product(input.T, gradient.T).T
