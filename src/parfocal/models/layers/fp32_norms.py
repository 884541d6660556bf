"""Layer norms and softmax in fp32 under autocast. PyTorch's CUDA rules say so, and those of other devices do not."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_WIDE = {functional.layer_norm, functional.group_norm, functional.rms_norm} | {
    getattr(owner, name) for owner in (torch, Tensor, functional) for name in ("softmax", "log_softmax")
}


def wide_norms(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cuda" else _Widening(device.type)


class _Widening(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WIDE and torch.is_autocast_enabled(self._device_type):
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return func(*args, **(kwargs or {}))
