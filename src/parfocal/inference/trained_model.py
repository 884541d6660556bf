"""Trained weights that say what they are: a run's, or a hub model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError
from parfocal.core.seeding import borrowed_globals
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.building import build_network, output_width
from parfocal.models.heads import head_modules
from parfocal.models.metadata import ModelMetadata
from parfocal.models.weights.files import is_safetensors
from parfocal.models.weights.pretrained import hub_class_names, named_weights
from parfocal.models.weights.state_dict import load_weights
from parfocal.models.weights.stored import read_metadata, run_weights
from parfocal.quantization.simulation import simulate
from parfocal.tasks import BACKBONE_TASK, DEFAULT_TASK, task_spec


@dataclass(frozen=True)
class TrainedModel:
    fetch: Callable[[], Path]
    metadata: ModelMetadata
    other_class_names: Sequence[tuple[str, ...]] = ()


def trained_on_disk(path: Path) -> TrainedModel | None:
    """None for a file that Parfocal did not write as weights."""
    file = run_weights(path) if path.is_dir() else path
    metadata = read_metadata(file) if is_safetensors(file) else None
    return None if metadata is None else TrainedModel(lambda: file, metadata)


def trained_on_hub(name: str) -> TrainedModel:
    weights = named_weights(name)
    data: Any = Recipe().changed(data=weights.data).data
    classes, *other_names = hub_class_names(weights.config)
    task = DEFAULT_TASK if classes else BACKBONE_TASK
    metadata = task_spec(task).metadata(
        task=task,
        classes=classes,
        preprocessing=Preprocessing.from_recipe(data),
        network=str(weights.network),
        network_args=weights.network_args,
    )
    return TrainedModel(weights.fetch, metadata, other_names)


def load_trained(file: Path, metadata: ModelMetadata, name: str) -> nn.Module:
    """In evaluation mode, from images to the metadata's `outputs`."""
    shape, classes = metadata.preprocessing.shape, len(metadata.head_names)
    args = {key: value for key, value in metadata.network_args.items() if key != "in_chans"}
    if "img_size" in args:
        args["img_size"] = shape[1] if shape[1] == shape[2] else list(shape[1:])
    with borrowed_globals(0):
        network = build_network(metadata.network, args, classes, shape)
        metadata.complete(network)
        if metadata.quantization is not None:
            simulate(network, metadata.quantization, shape)
    stored = read_metadata(file) if is_safetensors(file) else None
    size = stored.preprocessing.shape[1:] if stored and stored.preprocessing.shape != shape else None
    if not load_weights(network, file, head_modules(network, classes), name, keep_head=True, trained_size=size):
        raise BadInputError(f"{name} has no weights for its head of {classes} outputs.")
    output_width(network, metadata.network, shape, classes)
    return metadata.deployed(network).eval()
