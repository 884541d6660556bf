"""Copies from the host to a device, for which neither waits."""

import torch
from torch import Tensor

WITH_STREAMS = ("cuda", "xpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is safe to leave running: that memory is not reused before it ends."""
    if device.type in WITH_STREAMS and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
