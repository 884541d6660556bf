"""Copies between the host and a device, for which neither waits."""

from collections.abc import Callable

import torch
from torch import Tensor

WITH_STREAMS = ("cuda", "xpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is safe to leave running: that memory is not reused before it ends."""
    if device.type in WITH_STREAMS and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start the copy. Calling the result waits for it, and not for the work that has been queued since."""
    if tensor.device.type not in WITH_STREAMS:
        return tensor.cpu
    copy, arrival = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
    arrival.record(torch.accelerator.current_stream(tensor.device))

    def arrived() -> Tensor:
        arrival.synchronize()
        return copy

    return arrived
