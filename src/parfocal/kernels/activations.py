"""Activations that keep no copy of their input. In place, PyTorch's own make one for the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import is_exactly


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Tensor]
    in_onednn: tuple[str, tuple[float, ...]] = ("none", ())
    needs_input: bool = False
    backward: tuple[str, tuple[float, ...]] | None = None
    """Where the output tells as well where it has clipped: the operator that gives the gradient, with its limits."""
    owns_gradient: bool = False
    """Nothing else will hold the gradient of the output, so it may be overwritten."""

    def __call__(self, values: Tensor) -> Tensor:
        """Of values that nothing else reads."""
        if self.backward is not None:
            return _Clipped.apply(values, self)  # type: ignore[no-any-return]
        return self.function(values, inplace=not values.requires_grad)

    def gradient(self, gradient: Tensor, output: Tensor) -> Tensor:
        assert self.backward is not None
        operator, limits = getattr(torch.ops.aten, self.backward[0]), self.backward[1]
        if self.owns_gradient and not torch.is_grad_enabled():
            return operator.grad_input(gradient, output, *limits, grad_input=gradient)  # type: ignore[no-any-return]
        return operator(gradient, output, *limits)  # type: ignore[no-any-return]


def _unchanged(values: Tensor, inplace: bool = False) -> Tensor:
    return values


IDENTITY = Activation(_unchanged)
ACTIVATIONS: dict[type, Activation] = {
    nn.Identity: IDENTITY,
    nn.ReLU: Activation(functional.relu, ("relu", ()), backward=("threshold_backward", (0,))),
    nn.ReLU6: Activation(functional.relu6, ("hardtanh", (0.0, 6.0)), backward=("hardtanh_backward", (0, 6))),
    nn.Hardswish: Activation(functional.hardswish, ("hardswish", ()), needs_input=True),
    nn.SiLU: Activation(functional.silu, ("swish", ()), needs_input=True),
}


def activation_of(module: nn.Module) -> Activation:
    activation = ACTIVATIONS.get(type(module), IDENTITY)
    if type(module) is nn.ReLU6 and not module.inplace:  # what follows may then change its output in place
        return replace(activation, needs_input=True, backward=None)
    return activation


def clip_without_copy(network: nn.Module) -> None:
    for module in network.modules():
        if is_exactly(module, nn.ReLU6) and module.inplace:
            replace_forward(module, ACTIVATIONS[nn.ReLU6])


class _Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, activation: Activation) -> Tensor:
        context.mark_dirty(activation.function(values, inplace=True))
        context.save_for_backward(values)
        context.activation = activation
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.activation.gradient(gradient, *context.saved_tensors), None
