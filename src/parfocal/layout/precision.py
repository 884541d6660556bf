"""Which parts of a network are stored and computed in half precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map_only

from parfocal.config.sections.execution import Half, PrecisionName
from parfocal.core.errors import BadInputError
from parfocal.core.patterns import is_inside, outermost, select
from parfocal.kernels.forward import replace_forward
from parfocal.models.layers.fp32_norms import wide_norms

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: PrecisionName = "fp32"
    half: Half = Half()  # noqa: RUF009 (it is frozen)
    never: tuple[str, ...] = ()
    always: tuple[str, ...] = ()

    @classmethod
    def choose(cls, name: PrecisionName, half: Half, network: nn.Module) -> Self:
        callable_modules = [
            n for n, m in network.named_modules() if n and not isinstance(m, nn.ModuleList | nn.ModuleDict)
        ]
        never = sorted(outermost(select(half.never, callable_modules, "execution.half.never")))
        always = sorted(outermost(select(half.always, callable_modules, "execution.half.always")))
        if both := next((a for a in always for n in never if is_inside(a, n) or is_inside(n, a)), None):
            raise BadInputError(f"execution.half.always and execution.half.never overlap at {both!r}.")
        return cls() if name == "fp32" else cls(name, half, tuple(never), tuple(always))

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.name]

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.dtype if self.half.weights else torch.float32

    @property
    def gradient_dtype(self) -> torch.dtype:
        return self.dtype if self.half.gradients else torch.float32

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return nullcontext() if self.name == "fp32" else torch.autocast(device.type, self.dtype)

    def wide_norms(self, device: torch.device) -> AbstractContextManager[Any]:
        """Goes with `autocast`. A recomputation restores that by itself, and not this."""
        return nullcontext() if self.name == "fp32" else wide_norms(device)

    def apply(self, network: nn.Module, device: torch.device, *, trained: bool) -> None:
        """Cast the weights and pin the forced modules. An EMA model keeps fp32 weights: it moves in tiny steps."""
        for name, module in network.named_modules() if trained else ():
            if self.stores_half(name, module):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(self.dtype)
        for names, dtype in ((self.never, torch.float32), (self.always if trained else (), self.dtype)):
            for module in map(network.get_submodule, names):
                replace_forward(module, _forced, module.forward, dtype, device.type)

    def stores_half(self, name: str, module: nn.Module) -> bool:
        if isinstance(module, _NormBase) or any(is_inside(name, forced) for forced in self.never):
            return False  # BatchNorm's kernels want its weights in the type of its statistics
        if any(is_inside(name, forced) for forced in self.always):
            return True
        return self.half.weights and "Norm" not in type(module).__name__


def _forced(forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)
