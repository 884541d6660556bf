"""The last step of preprocessing, which PyTorch takes on the network's device."""

import torch
from torch import Tensor

from parfocal.data.transforms.preprocessing import Preprocessing


class Normalizer:
    """uint8 batches to normalised floats, on the device where they lie."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        if images.device not in self._constants:
            with torch.inference_mode(False):
                both = torch.tensor([self._preprocessing.mean, self._preprocessing.std], dtype=torch.float32) * 255
                mean, std = both.view(2, -1, 1, 1).to(images.device)
            self._constants[images.device] = mean, std
        mean, std = self._constants[images.device]
        return images.float().sub_(mean).div_(std)
