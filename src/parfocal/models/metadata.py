"""What a trained network needs beside its weights. `model.safetensors` and every export carry it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from parfocal.config.loader import is_run
from parfocal.config.sections.fields import TaskName
from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_versioned_json, replacing
from parfocal.data.transforms.preprocessing import Preprocessing

METADATA_KEY = "parfocal"
METADATA_VERSION = 2
"""Only a quantized model needs 2, so a float one is written as 1."""
QUANTIZERS = "quantization"
"""The module that holds a quantized network's ranges."""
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
    model_config = ConfigDict(frozen=True)

    version: int = 1
    task: TaskName = "classify"
    classes: tuple[str, ...]
    activation: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the logits into scores."""
    multi_label: bool = False
    """Whether every class with a score above a threshold is a label, and not just the likeliest."""
    preprocessing: Preprocessing
    network: str
    network_args: dict[str, JsonValue]
    recognition: Recognition | None = None
    quantization: Quantization | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logits", "embeddings") if self.classes else ("embeddings",)

    def quantized(self, settings: Quantization | None) -> Self:
        return self.model_copy(update={"quantization": settings, "version": 1 if settings is None else 2})

    def with_threshold(self, threshold: float | None) -> Self:
        recognition = self.recognition and self.recognition.model_copy(update={"threshold": threshold})
        return self.model_copy(update={"recognition": recognition})

    @classmethod
    def from_json(cls, text: str, origin: object) -> Self:
        try:
            return cls.model_validate(read_versioned_json(text, f"The metadata in {origin}", METADATA_VERSION))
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
