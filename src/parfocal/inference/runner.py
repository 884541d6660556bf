"""Running a found model over images."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from parfocal.config.sections.data import Data
from parfocal.config.sections.execution import Execution
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.in_memory import refuse_other_processes
from parfocal.core.io.files import user_path
from parfocal.data.dataset import Dataset
from parfocal.data.loader import Loader
from parfocal.data.readers.archives import on_disk
from parfocal.data.readers.folders import image_files
from parfocal.data.readers.shards import shards_at
from parfocal.data.readers.tables.grids import GRID_SUFFIXES
from parfocal.data.splits.reader import open_split
from parfocal.data.stores import Files
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.runner import BatchRunner, EvalLoader
from parfocal.inference.onnx_model import OnnxModel
from parfocal.inference.source import ModelSource
from parfocal.layout.precision import Precision
from parfocal.models.memory_format import choose_memory_format

_PIXELS_AT_ONCE = {"cpu": 16 * 224 * 224, "accelerator": 128 * 224 * 224}
_MOST_IMAGES_AT_ONCE = 256


def execution_of(source: ModelSource) -> Execution:
    execution = source.settings.execution
    refuse_other_processes(
        execution.processes, [*source.settings.data.places, "" if source.is_onnx else source.metadata.network]
    )
    if not source.is_onnx:
        return execution
    if execution.device not in ("auto", "cpu"):
        raise BadInputError(
            f"An ONNX file is run on the CPU. For execution.device={execution.device}, name the run folder."
        )
    return execution.model_copy(update={"device": "cpu"})


def model_runner(
    source: ModelSource,
    output: str,
    process_group: ProcessGroup,
    model: Callable[[Tensor], Sequence[Tensor]] | None = None,
    max_unreadable: float | None = None,
) -> BatchRunner:
    """A runner of the model's `logits` or `embeddings`. Unless asked otherwise it computes in fp32, as exports do."""
    execution, preprocessing, place = (
        source.settings.execution,
        source.metadata.preprocessing,
        source.metadata.outputs.index(output),
    )
    if model is None and source.is_onnx:
        model = OnnxModel(source.file)
    elif model is None:
        model = source.load_network().to(process_group.device)
        choose_memory_format(model, fast=execution.uses("channels_last"))
    precision = Precision() if execution.precision == "auto" else Precision(execution.precision)

    def forward(images: Tensor) -> Tensor:
        with precision.autocast(process_group.device), precision.wide_norms(process_group.device):
            return model(images)[place]

    pixels = _PIXELS_AT_ONCE["cpu" if process_group.device.type == "cpu" else "accelerator"]
    fitting = min(_MOST_IMAGES_AT_ONCE, max(1, pixels // (preprocessing.size[0] * preprocessing.size[1])))
    loader = Loader.for_device(source.settings.data.workers, process_group.device, process_group.host_size)
    batch_size = fitting if execution.micro_batch == "auto" else execution.micro_batch
    share = source.settings.data.max_unreadable if max_unreadable is None else max_unreadable
    eval_loader = EvalLoader(preprocessing, preprocessing, loader, batch_size, max_unreadable=share)
    return BatchRunner.of_whole(forward, eval_loader, process_group)


def unlabelled_images(places: Iterable[str | os.PathLike[str]], data: Data | None = None) -> Dataset:
    """The files named, and every image in the folders named, under the paths that the user gave; or one set."""
    named, paths = [on_disk(user_path(place)) for place in places], list[str]()
    for path in named:
        if (path.suffix.lower() in (*GRID_SUFFIXES, ".rec") and path.is_file()) or shards_at(path):
            if len(named) > 1:
                raise BadInputError(f"{path} is a table or holds shards. Name it alone, without other images.")
            return open_split(str(path), data or Data(), (0, 0), needs_labels=False)
        if path.is_dir():
            if not (found := [str(path / name) for name in image_files(path)]):
                raise BadInputError(f"{path} holds no images.")
            paths += found
        elif path.exists():
            paths.append(str(path))
        else:
            raise BadInputError(f"{path} does not exist.{similar_path(path)}")
    if not paths:
        raise BadInputError("Name at least one image, or a folder of them.")
    return Dataset("the images", Files(Path(), paths), np.arange(len(paths)), np.zeros(len(paths), np.int64), ("",))
