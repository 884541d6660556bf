"""Images as the portfolio's frozen networks see them, for judging their labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.audit.ridge import concatenated
from parfocal.data.dataset import Dataset, Indices, Values
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.loaded_model import load_model
from parfocal.inference.source import find_model
from parfocal.layout.devices import find_device
from parfocal.models import portfolio
from parfocal.prediction.stream import Stream

_GRID = 3


@dataclass(frozen=True)
class PortfolioFeatures:
    readable: list[Indices]
    """Of each set."""
    values: Values
    preprocessing: Preprocessing


def portfolio_features(sets: Sequence[Dataset], tones: Mapping[str, object], device: str) -> PortfolioFeatures:
    found, missing = [], []
    for backbone in (one for one in portfolio.PORTFOLIO if not one.needs_budget):
        try:
            streams = list(_streams(backbone, tones, device))
        except BadInputError as error:
            missing.append(error)
            continue
        for stream, place in streams:
            found.append([stream.embeddings(images, place, f"reading with {backbone.network}", {}) for images in sets])
    if missing and not found:
        raise missing[0]
    for cause in missing:
        log.warning(f"The labels are judged with fewer networks. {cause}")
    values = concatenated([np.concatenate([values for _, values in own if len(values)]) for own in found])
    return PortfolioFeatures([indices for indices, _ in found[0]], values, stream.preprocessing)


def _streams(backbone: portfolio.Backbone, tones: Mapping[str, object], device: str) -> Iterator[tuple[Stream, int]]:
    """Each with the place of its features among its outputs."""
    seeing = {"size": backbone.size, "resize": "squash", "crop_fraction": 1.0, **tones}
    source = find_model(backbone.weights, {"data": seeing, "execution.device": device})
    process_group = ProcessGroup(find_device(device))
    yield load_model(source, process_group).stream, source.metadata.outputs.index("embeddings")
    if backbone.middle_stage is not None:
        network = source.load_network().to(process_group.device).get_submodule("network")

        def textures_by_place(images: Tensor) -> list[Tensor]:
            maps = network.forward_intermediates(  # type: ignore[operator]
                images, indices=[backbone.middle_stage], stop_early=True, intermediates_only=True
            )
            return [functional.adaptive_avg_pool2d(maps[0].cpu(), _GRID).flatten(1)]

        yield load_model(source, process_group, textures_by_place).stream, 0
