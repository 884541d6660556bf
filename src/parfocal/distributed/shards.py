"""Tensors that FSDP may have sharded."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This process's part, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def host_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy of this process's part on the CPU, which still knows its place in the whole."""
    copy = local(tensor).to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
    # `from_local` would move the copy back to the mesh's device.
    return DTensor(copy, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else copy


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:  # a branch that these samples did not take; other layouts would see zeros
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    return weight.grad
