"""Running a saved file against the network that it was written from."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.core.errors import RunFailedError, first_line
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.models.metadata import ModelMetadata
from parfocal.quantization.simulation import simulation_of

VERIFIED_BATCHES = (1, 2, 7)
TOLERANCE = 1e-3
"""Of the largest value of each output, or of 1 if that is larger."""
_TIMES_ROUNDING = 2.0
"""One last digit that differs flips a level, and that flips more. Two such networks can be √2 times as far from each
other as each is from float."""

Model = Callable[[Tensor], Sequence[Tensor]]


@torch.no_grad()
def verify_export(exported: Model, network: nn.Module, metadata: ModelMetadata) -> float:
    """The largest error. A quantized file is held to its simulation, within the noise of its own rounding."""
    batches, allowed, worst = list(_images(metadata)), [0.0] * len(metadata.outputs), 0.0
    expected = [network(images) for images in batches]
    if metadata.quantization is not None:
        with simulation_of(network).suspended():
            floats = network(torch.cat(batches))
        rounded = map(torch.cat, zip(*expected, strict=True))
        allowed = [
            _TIMES_ROUNDING * float((one - other).abs().max()) for one, other in zip(rounded, floats, strict=True)
        ]
    for images, references in zip(batches, expected, strict=True):
        try:
            outputs = exported(images)
        except Exception as failure:
            raise RunFailedError(f"The export fails on a batch of {len(images)}: {first_line(failure)}") from failure
        for name, actual, reference, noise in zip(metadata.outputs, outputs, references, allowed, strict=True):
            error = float((actual - reference).abs().max()) if actual.shape == reference.shape else torch.inf
            if not error <= noise + TOLERANCE * max(1.0, float(reference.abs().max())):
                raise RunFailedError(
                    f"The export failed its verification: on a batch of {len(images)}, its {name} differ from "
                    f"PyTorch's by {error:.3g}. No file was written."
                )
            worst = max(worst, error)
    return worst


def _images(metadata: ModelMetadata) -> Iterator[Tensor]:
    """Blobs under a little grain: pure noise would look the same to a network in every image."""
    generator, (channels, *size) = torch.Generator().manual_seed(0), metadata.preprocessing.shape
    for batch in VERIFIED_BATCHES:
        blobs = functional.interpolate(torch.rand(batch, channels, 6, 6, generator=generator), size, mode="bilinear")
        pixels = (blobs * 223 + torch.rand(blobs.shape, generator=generator) * 32).to(torch.uint8)
        yield Normalizer(metadata.preprocessing)(pixels)
