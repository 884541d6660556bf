"""What a trained network needs beside its weights. `model.safetensors` and every export carry it.

Reading it imports no PyTorch, which would take an ONNX file's prediction many times longer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError, field_serializer

from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_versioned_json
from parfocal.data.decode.decoder import USUAL_TONES
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.out_of_distribution import Familiar
from parfocal.tasks import DEFAULT_TASK, metadata_class

if TYPE_CHECKING:
    from torch import Tensor, nn

    from parfocal.prediction.predictions import Predictor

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
    identity_depth: int | None = None
    """How many levels of a gallery's folders name an identity. None is all."""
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
    familiar: Familiar | None = None
    """What tells an unknown image. Without it none is called so."""
    temperature: float | None = None
    """What calibration has divided the head by."""

    @field_serializer("version")
    def _written_version(self, version: int) -> int:
        """A release that reads only 1 and 2 would pass over the tones, and show the network other pictures."""
        is_usual = self.preprocessing.tones == USUAL_TONES and self.preprocessing.resize != "pad"
        return version if is_usual else max(version, 3)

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
        from parfocal.models.heads import DeployedBackbone

        return DeployedBackbone(network)

    def predictor(self, top: int, threshold: float | None) -> Predictor | None:
        """None for a model that only embeds."""
        return None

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
        from torch.nn.functional import cosine_similarity

        return cosine_similarity(actual, expected)

    def for_timm(self, network: nn.Module) -> Self:
        """Fold into the network whatever `deployed` does to its output that timm would not."""
        return self

    def obstacle_for_timm(self) -> str | None:
        return None

    def quantized(self, settings: Quantization | None) -> Self:
        oldest = type(self).model_fields["version"].default
        return self.model_copy(update={"quantization": settings, "version": max(oldest, 1 if settings is None else 2)})

    @staticmethod
    def from_json(text: str, origin: object) -> ModelMetadata:
        """As its task's class."""
        stored = read_versioned_json(text, f"The metadata in {origin}", METADATA_VERSION)
        try:
            return metadata_class(str(stored.get("task", DEFAULT_TASK))).model_validate(stored)
        except ValidationError as error:
            raise BadInputError(f"The metadata in {origin} is damaged: {first_line(error)}") from error
