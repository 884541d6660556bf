"""The section `recognize`, and the defaults that the task gives the other sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from parfocal.config.sections.fields import Auto, Count, NonNegative, Positive, Section, Several, Share, Text
from parfocal.core.errors import suggestion

RECOGNIZE_DEFAULTS: dict[str, Any] = {
    "augment": {"crop_area": [0.7, 1.0]},
    "evaluate": {"metric": "verification_accuracy"},
}
_MARGINS = {"arcface": {}, "cosface": {"m2": 0.0, "m3": 0.4}, "sphereface": {"m1": 1.35, "m2": 0.0}}


class Margin(Section):
    m1: Positive = 1.0
    """The true class's cosine becomes cos(m1·θ + m2) − m3. `margin` may be `arcface`, `cosface` or `sphereface`."""
    m2: NonNegative = 0.5
    """Added to the angle."""
    m3: NonNegative = 0.0
    """Taken off the cosine."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in _MARGINS:
            raise ValueError(f"choose {', '.join(_MARGINS)}, or set m1, m2 and m3.{suggestion(value, _MARGINS)}")
        return _MARGINS[value.lower()] if isinstance(value, str) else value


class Verification(Section):
    flip_test: Auto | bool = "auto"
    """Add each image's embedding to that of its mirror image. `auto`: if training flips images."""
    pairs: Annotated[int, Field(ge=2)] = 6000
    """How many pairs to draw from identity folders, half of them of one identity."""
    most_held_out: Annotated[int, Field(ge=2)] = 1000
    """The most identities that a fraction in `data.val` holds out."""
    far: Several[Annotated[float, Field(gt=0, lt=1)]] = (0.01, 0.001)
    """The false accept rates at which to report the true accept rate."""
    root: Text | None = None
    """The folder that the paths in pair lists start from. Default: the list's own folder, then `data.root`."""


class Recognize(Section):
    embedding_size: Auto | Count = "auto"
    """The embedding's length. `auto` is that of a run in `model.pretrained`, else 512."""
    embedding_layer: Auto | bool = "auto"
    """End the network in a linear layer and a BatchNorm. `auto`: unless it is IResNet, MobileFaceNet or FaceViT."""
    fit_embedding: Auto | bool = "auto"
    """Before step 0, fit the embedding layer and the centres on frozen features. `auto`: for a pretrained network
    with a new embedding layer."""
    fit_samples: Count = 5000
    """The most training images that they are fitted on."""
    classes: Annotated[int, Field(ge=2)] | None = None
    """The number of classes, where labels are numbers from 0 that need not all occur. Default: the data's."""
    identity_depth: Auto | Count = "auto"
    """How many levels of folders name an identity. `auto` is all, down to the one that holds the image."""
    orientations: Literal[1, 4, 8] = 1
    """Train on each identity's 4 quarter turns, or on those and their mirror images, as identities of their own. It
    suits letters and signs. The training data, and so an epoch, grows by this factor."""
    margin: Margin = Margin()
    scale: Positive = 64.0
    """What the cosines are multiplied by."""
    sample_ratio: Share = 1.0
    """The share of the classes in each step's softmax: those of the batch, and others drawn by the seed."""
    dense_update: bool = False
    """Give the centres that were not sampled decay and momentum too."""
    clip_centers: bool = True
    """Let `optimizer.clip` cover the centres, at the cost of computing their gradient twice."""
    verification: Verification = Verification()
