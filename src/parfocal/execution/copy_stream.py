"""A batch travels to the device while the step before it still computes there."""

import torch

from parfocal.core.contracts import Batch
from parfocal.core.system.transfers import WITH_STREAMS


class CopyStream:
    """The host runs ahead of the device, so a copy that does not queue behind the kernels overlaps with them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device) if device.type in WITH_STREAMS else None

    def __call__(self, batch: Batch) -> Batch:
        if self._stream is None:
            return batch.to(self._device)
        with self._stream:
            batch = batch.to(self._device)
        computing = torch.accelerator.current_stream(self._device)
        computing.wait_stream(self._stream)
        for tensor in (*batch.images, batch.labels):
            tensor.record_stream(computing)  # or the next copy could take its memory while kernels still read it
        return batch
