"""The recipe of DINO."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from parfocal.config.recipe import Recipe
from parfocal.config.sections.augment import Jitter
from parfocal.config.sections.fields import (
    AreaRange,
    Auto,
    Count,
    Duration,
    Momentum,
    Natural,
    NonNegative,
    Positive,
    Probability,
    Range,
    Section,
    Text,
)
from parfocal.tasks.dino.earlier_recipes import in_todays_keys


class ViewJitter(Jitter):
    SHORT_FORMS = ({"type": "number"},)

    brightness: NonNegative = 0.4
    """Scale brightness by up to this much, either way. A bare number for `color_jitter` sets the first three."""
    contrast: NonNegative = 0.4
    """The same for contrast."""
    saturation: NonNegative = 0.2
    """The same for saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Turn the hue by up to this share of the colour wheel."""
    probability: Probability = 0.8
    """The share of crops that are jittered."""


class Views(Section):
    global_area: AreaRange = (0.4, 1.0)
    """The share of the image in each of the two global crops, which have `data.size`."""
    local_crops: Natural = 8
    """How many local crops the student sees besides."""
    local_size: Auto | Count | tuple[Count, Count] = "auto"
    """Their size. `auto` is 3/7 of `data.size`, rounded to whole patches, if the network takes a second size."""
    local_area: AreaRange = (0.05, 0.4)
    """The share of the image in a local crop."""
    flip: Probability = 0.5
    """The chance of a left-right flip."""
    color_jitter: ViewJitter = ViewJitter()
    grey: Probability = 0.2
    """The chance of losing all colour."""
    blur: tuple[Probability, Probability, Probability] = (1.0, 0.1, 0.5)
    """The chance of a Gaussian blur: for the first global crop, the second, and the local ones."""
    blur_radius: Range = (0.1, 2.0)
    """Its radius at a `data.size` of 224. At other sizes it is scaled."""
    solarize: Probability = 0.2
    """The chance that the second global crop is solarised."""


class Head(Section):
    outputs: Count = 65536
    """The number of prototypes."""
    hidden: Count = 2048
    """The width of the two hidden layers."""
    bottleneck: Count = 256
    """The width of the unit vector that the prototypes are compared with."""
    batch_norm: bool = False
    """Put a BatchNorm before each GELU."""
    fixed_gain: bool = True
    """Keep each prototype at length 1. Off, it may learn better and is less stable."""
    freeze: Duration = "1 epoch"
    """How long the last layer is frozen."""


class Knn(Section):
    k: Count = 20
    """The neighbours that vote."""
    temperature: Positive = 0.07
    """Each votes with exp(cosine / temperature)."""
    gallery: Text | None = None
    """Labelled images to find neighbours in. Default: the training data if it has the validation classes, else the
    other validation images."""
    gallery_samples: Count = 10000
    """The most gallery images to use, as a seeded, stratified sample."""


class Dino(Section):
    version: Auto | Literal[1, 2] = "auto"
    """`1`, or `2` for DINOv2's objective, which adds a loss on masked patches and KoLeo, and needs a ViT. `auto` is 2
    from DINOv2's weights."""
    views: Views = Views()
    head: Head = Head()
    freeze_backbone: Auto | Duration = "auto"
    """How long the new heads are trained alone. `auto` is 20% from pretrained weights, else 0."""
    gelu: Literal["exact", "tanh"] = "exact"
    """`exact` or `tanh`, in the head and in a ViT."""
    drop_path: Momentum = 0.1
    """Stochastic depth in the student, unless `model.args.drop_path_rate` is set or the network has none."""
    student_temperature: Positive = 0.1
    """What the student's outputs are divided by."""
    teacher_temperature: Auto | Positive = "auto"
    """The same for the teacher's, once they are centred. Lower is sharper. `auto` is 0.04, or 0.07 for version 2 from
    scratch."""
    warmup_temperature: Positive = 0.04
    """The teacher's temperature in the first epoch."""
    temperature_warmup: Auto | Duration = "auto"
    """It rises once an epoch, and reaches `teacher_temperature` in the last epoch of this time. `auto` is 0, or 30% for
    version 2."""
    teacher_momentum: Auto | Probability = "auto"
    """The share of its weights that the teacher keeps at each step. It rises to 1 on a cosine. `auto` is 0.996, or
    0.992 for version 2."""
    center_momentum: Probability = 0.9
    """The same for the centre, which follows the teacher's mean output."""
    patch_weight: NonNegative = 1.0
    """In version 2, the weight of the loss on masked patches."""
    mask_ratio: AreaRange = (0.1, 0.5)
    """In version 2, the share of the patches that are masked in one of an image's two global crops."""
    koleo_weight: NonNegative = 0.1
    """In version 2, the weight of KoLeo, which spreads the features of each group of `train.norm_batch` samples."""
    knn: Knn = Knn()


class DinoRecipe(Recipe):
    DEFAULTS: ClassVar = {
        "optimizer": {"layer_decay": "auto", "clip": {"norm": 3.0, "scope": "tensor"}},
        "schedule": {"warmup": "10%", "warmup_start": 0.0, "final_value": 1e-6},
        "weight_decay_schedule": {"kind": "cosine", "final": 10.0},
        "evaluate": {"every": "10%", "metric": "knn_top1"},
    }
    DEFAULT_NETWORK = "vit_small_patch16_224"
    DEFAULT_EPOCHS = 100
    STARTS_PRETRAINED = False
    READS = ("data.group",)
    INSTEAD: ClassVar = {
        "augment": "dino.views",
        "ema": "dino.teacher_momentum",
        "evaluate.samples": "dino.knn.gallery_samples",
    }
    DATA_ROOTS = ("dino.knn.gallery",)
    SECTION_ACTS_ON_TRAINED = True

    dino: Dino = Dino()

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_run(cls, tree: Any) -> Any:
        return in_todays_keys(tree)

    def with_task_autos(self) -> Self:
        """Without labels, nothing can show that a crop is harmless."""
        return super().with_task_autos().changed(data=self.data.uncropped())
