"""`model.max_size` and `model.max_latency`, as measured on an exported file."""

import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from torch import nn

from parfocal.config.durations import in_seconds
from parfocal.config.recipe import Model
from parfocal.config.sections.fields import in_bytes
from parfocal.core.io.files import writing
from parfocal.core.seeding import borrowed_globals
from parfocal.exports.writer import DEFAULT_OPSET, write_export
from parfocal.models.analysis.size import count_parameters
from parfocal.models.heads import head_modules, is_linear
from parfocal.models.metadata import ModelMetadata
from parfocal.models.out_of_distribution import stored_bytes

_TIMINGS = 15


def exceeded_limit(limits: Model, network: nn.Module, metadata: ModelMetadata) -> str:
    """What is beyond its limit, or nothing. The values of the weights make no difference."""
    most_bytes = in_bytes(limits.max_size) if limits.max_size else None
    if most_bytes and (size := 4 * count_parameters(network)) > 1.1 * most_bytes:  # no export need show that
        return _too_large(size)
    with writing("a trial export"), tempfile.TemporaryDirectory() as scratch, borrowed_globals(0):
        exported = write_export(metadata.deployed(network).eval(), metadata, Path(scratch, "m.onnx"), DEFAULT_OPSET)
        heads = head_modules(network, len(metadata.head_names)).values()
        width = max((head.get_parameter("weight")[0].numel() for head in heads if is_linear(head)), default=0)
        size = sum(file.stat().st_size for file in Path(scratch).iterdir()) + stored_bytes(width)
        if most_bytes and size > most_bytes:
            return _too_large(size)
        if limits.max_latency:
            image = torch.randn(1, *metadata.preprocessing.shape)
            latency = statistics.median(timeit.repeat(lambda: exported(image), number=1, repeat=_TIMINGS))
            if latency > in_seconds(limits.max_latency):
                return f"{latency * 1e3:.3g} ms is over model.max_latency"
    return ""


def _too_large(size: int) -> str:
    return f"{size / 1e6:.3g} MB is over model.max_size"
