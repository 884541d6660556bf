"""timm's squeeze-and-excitation, whose backward pass here writes the gradient of the maps once and not three times."""

from typing import Any

import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels import cpu_convolution
from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import are_plain, has_hooks, is_exactly, is_unchanged


def fuse_gates(network: nn.Module) -> None:
    for module in network.modules():
        if is_exactly(module, SqueezeExcite) and all(map(is_unchanged, module.children())):
            weights = {name for name, _ in module.named_parameters()}
            if weights == {f"conv_{step}.{part}" for step in ("reduce", "expand") for part in ("weight", "bias")}:
                replace_forward(module, _forward, module)


def _forward(module: Any, maps: Tensor) -> Tensor:
    is_large = maps.numel() >= 2 * cpu_convolution.FEWEST_VALUES and are_plain(maps)
    if not (is_large and torch.is_grad_enabled()) or any(map(has_hooks, module.children())):
        return SqueezeExcite.forward(module, maps)  # type: ignore[no-any-return]
    return _Gated.apply(module, maps, *module.parameters())  # type: ignore[no-any-return]


def _gate(module: Any, means: Tensor, *weights: Tensor) -> Tensor:
    """In the weights' own type. For so few values, oneDNN's set-up would take longer than the product."""
    with torch.autocast("cpu", enabled=False):
        hidden = module.act1(functional.linear(means.to(weights[0].dtype), weights[0].flatten(1), weights[1]))
        gate: Tensor = module.gate(functional.linear(hidden, weights[2].flatten(1), weights[3]))
    return gate.to(means.dtype)[..., None, None]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, module: Any, maps: Tensor, *weights: Tensor) -> Tensor:
        context.module = module
        context.save_for_backward(maps, means := maps.mean((2, 3)), *weights)
        return maps * _gate(module, means, *weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, means, *weights), goes_on = context.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            means = maps.mean((2, 3)) if goes_on and maps.requires_grad else means.detach().requires_grad_()
            weights = [one if one.requires_grad else one.detach().requires_grad_() for one in weights]
            gate = _gate(context.module, means, *weights)
        of_gate = (room := maps * gradient).sum((2, 3), keepdim=True)
        of_means, *of_weights = torch.autograd.grad(gate, [means, *weights], of_gate, create_graph=goes_on)
        spread = (of_means / maps.shape[2:].numel())[..., None, None]
        return (
            None,
            spread.addcmul(gradient, gate) if goes_on else torch.addcmul(spread, gradient, gate, out=room),
            *of_weights,
        )
