"""What a trained network needs beside its weights. `model.safetensors` and every export carry it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError, field_serializer
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from parfocal.config.loader import is_run
from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_versioned_json, replacing
from parfocal.data.decode.decoder import USUAL_TONES
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.heads import Backbone
from parfocal.tasks import DEFAULT_TASK, task_spec

METADATA_KEY = "parfocal"
METADATA_VERSION = 3
"""A model is written at the oldest version that can hold it, so that earlier releases run what they can."""
RUN_WEIGHTS = "model.safetensors"


class Recognition(BaseModel):
    model_config = ConfigDict(frozen=True)

    embedding_size: int
    embedding_layer: bool
    """Whether one was added to the named network."""
    flip_test: bool
    """Whether the threshold is for the sum of the embeddings of an image and its mirror image."""
    threshold: float | None = None
    """Two images are of one identity if their cosine is above this. None without validation."""


class ModelMetadata(BaseModel):
    """Each task derives its own. As it stands, the model is a backbone that gives embeddings."""

    model_config = ConfigDict(frozen=True)

    version: int = 1
    task: str = DEFAULT_TASK
    classes: tuple[str, ...] = ()
    activation: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the logits into scores."""
    multi_label: bool = False
    """Whether every class with a score above a threshold is a label, and not just the likeliest."""
    preprocessing: Preprocessing
    network: str
    network_args: dict[str, JsonValue]
    recognition: Recognition | None = None
    quantization: Quantization | None = None

    @field_serializer("version")
    def _written_version(self, version: int) -> int:
        """A release that reads only 1 and 2 would pass over the tones, and show the network other pictures."""
        return version if self.preprocessing.tones == USUAL_TONES else max(version, 3)

    @property
    def head_names(self) -> tuple[str, ...]:
        """One for each output of the network's head. Empty without a head."""
        return self.classes

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of what the deployed network gives."""
        return ("embeddings",)

    def complete(self, network: nn.Module) -> None:
        """Add the layers that the task adds to the named network."""

    def deployed(self, network: nn.Module) -> nn.Module:
        """From images to `outputs`. It has the network as its module `network`."""
        return Backbone(network)

    def with_scores(self, details: Mapping[str, Any]) -> Self:
        """With what validation has found of these weights."""
        return self

    def comparable(self, outputs: Tensor) -> Tensor:
        """The network's own output without what has no effect, to measure quantization noise on."""
        return outputs

    def undeployed(self, outputs: Tensor) -> Tensor:
        """The first of the deployed `outputs`, as the network itself gives it."""
        return outputs

    def agreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        """For each image, up to 1: how well two networks' `comparable` outputs agree."""
        return functional.cosine_similarity(actual, expected)

    def for_timm(self, network: nn.Module) -> Self:
        """Fold into the network whatever `deployed` does to its output that timm would not."""
        return self

    def obstacle_for_timm(self) -> str | None:
        return None

    def quantized(self, settings: Quantization | None) -> Self:
        oldest = type(self).model_fields["version"].default
        return self.model_copy(update={"quantization": settings, "version": max(oldest, 1 if settings is None else 2)})

    @staticmethod
    def from_json(text: str, origin: object) -> "ModelMetadata":
        """As its task's class."""
        stored = read_versioned_json(text, f"The metadata in {origin}", METADATA_VERSION)
        try:
            return task_spec(str(stored.get("task", DEFAULT_TASK))).metadata.model_validate(stored)
        except ValidationError as error:
            raise BadInputError(f"The metadata in {origin} is damaged: {first_line(error)}") from error


def run_weights(folder: Path) -> Path:
    """The network to deploy of a run folder."""
    if (folder / RUN_WEIGHTS).is_file():
        return folder / RUN_WEIGHTS
    if is_run(folder):
        raise BadInputError(f"The run {folder} has no model yet. Go on with: parfocal train {folder} --resume")
    raise BadInputError(f"{folder} is not a run folder: it has no {RUN_WEIGHTS}.")


def read_metadata(path: Path) -> ModelMetadata | None:
    """The metadata in a safetensors file, if Parfocal wrote it."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
    except (SafetensorError, OSError) as error:
        raise BadInputError(f"{path} is damaged, or not a safetensors file: {first_line(error)}") from error
    return None if text is None else ModelMetadata.from_json(text, path)


def write_weights(path: Path, weights: Mapping[str, Tensor], metadata: ModelMetadata) -> None:
    # Cloned, because safetensors refuses tied weights. Written by us, so that the file obeys the umask.
    tensors = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, metadata={METADATA_KEY: metadata.model_dump_json()}))
