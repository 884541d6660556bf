"""The recipe of a recognition model."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import Auto, Count, NonNegative, Positive, Section, Several, Share, Text, autos
from parfocal.config.task_keys import ONE_VIEW
from parfocal.core.errors import suggestion

_MARGINS = {"arcface": {}, "cosface": {"m2": 0.0, "m3": 0.4}, "sphereface": {"m1": 1.35, "m2": 0.0}}


class Margin(Section):
    SHORT_FORMS = ({"type": "string"},)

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


class RecognizeRecipe(Recipe):
    DEFAULTS: ClassVar = {"augment": {"crop_area": [0.7, 1.0]}, "evaluate": {"metric": "verification_accuracy"}}
    READS = (*ONE_VIEW, "execution.centers")
    INSTEAD: ClassVar = {"evaluate.samples": "recognize.verification.pairs"}
    DATA_ROOTS = ("recognize.verification.root",)
    SECTION_ACTS_ON_TRAINED = True

    recognize: Recognize = Recognize()

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        if self.recognize.orientations == 8 and (self.augment.flip not in (0, "auto") or self.augment.vertical_flip):
            raise ValueError("with 8 orientations a mirror image is another identity, so set augment.flip=0")
        if self.optimizer.name not in ("sgd", "nesterov", "adam", "adamw"):
            raise ValueError("class centres are updated by row, so optimizer.name must be an SGD or an Adam")
        return self

    def with_task_autos(self) -> Self:
        no_flip = autos(self.augment, flip=0.0) if self.recognize.orientations == 8 else {}
        return super().with_task_autos().changed(augment=no_flip)
