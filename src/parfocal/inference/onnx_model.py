"""An exported file in the place of a PyTorch network."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from parfocal.core.system.processes import usable_cores
from parfocal.prediction.onnx_session import OnnxSession


class OnnxModel(OnnxSession):
    def __init__(self, path: Path, *, threads: int | None = None, optimized: Path | None = None) -> None:
        super().__init__(path, threads=threads or min(usable_cores(), torch.get_num_threads()), optimized=optimized)

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, self.run(np.ascontiguousarray(images.cpu().numpy()))))
