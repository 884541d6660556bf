"""The sections `data` and `augment`."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator, model_validator

from parfocal.recipe.fields import (
    AreaRange,
    Auto,
    Code,
    Count,
    Natural,
    NonNegative,
    Positive,
    Probability,
    Range,
    Section,
    Several,
    Share,
    Text,
)

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
SYNTHETIC = "synthetic"


class Synthetic(Section):
    samples: Count = 1024
    """How many images `data.train: synthetic` has."""
    classes: Count = 10
    """How many classes they have."""


class Table(Section):
    image_column: Count | Text | None = None
    """The column with the images' paths or ids: its name, or its number from 1. Default: found by name or content."""
    label_column: Several[Count | Text] = ()
    """Likewise the labels. Several columns each hold a label, or each are a class, with 1 or 0 for every image."""
    label_separator: Auto | Literal["semicolon", "bar", "comma", "space", "none"] = "auto"
    """What stands between the labels in one cell: `semicolon`, `bar`, `comma`, `space` or `none`."""
    sheet: Text | None = None
    """The sheet of a workbook. Default: the one that lists images."""

    @field_validator("sheet", mode="before")
    @classmethod
    def _from_year(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value


class Data(Section):
    train: Text | None = None
    """Class folders, a `path label` list file, a label table, shards, an IDX or CIFAR folder, a RecordIO file, or
    `synthetic`."""
    val: Auto | Annotated[float, Field(ge=0, lt=1)] | Text | Annotated[dict[str, Text], Field(min_length=1)] = "auto"
    """A path; names mapped to paths (the first picks the best model); a fraction of `train` to hold out; 0 for none.
    `auto` is the validation split found with the training split, else 0.1, or 0 for DINO."""
    root: Text | None = None
    """The folder that the paths in lists and tables start from. Default: the file's own folder."""
    table: Table = Table()
    multi_label: Auto | bool = "auto"
    """Whether an image has any number of labels, and not exactly one. `auto`: if the training table shows so."""
    size: Auto | Count | tuple[Count, Count] = "auto"
    """The network's input: one side, or [height, width]. `auto`, here and below, is the model's own."""
    channels: Auto | Literal[1, 3] = "auto"
    """1 for grey, 3 for colour."""
    channel_order: Auto | Literal["rgb", "bgr"] = "auto"
    """The order in which the network gets the colours: `rgb` or `bgr`."""
    mean: Auto | Several[float] = "auto"
    """Subtracted from pixels scaled to 0..1. One number, or one per channel in the network's order."""
    std: Auto | Several[Positive] = "auto"
    """What they are then divided by."""
    interpolation: Auto | Interpolation = "auto"
    """The filter for every resize: `nearest`, or with antialiasing `bilinear`, `bicubic` or `lanczos`."""
    resize: Auto | Literal["shortest", "squash"] = "auto"
    """For evaluation: keep the aspect ratio and fit the `shortest` side, or `squash` the whole image."""
    crop_fraction: Auto | Share = "auto"
    """For evaluation: resize to `size` divided by this, then crop the centre."""
    scaled_decode: bool = True
    """In training, decode a large JPEG at 1/2, 1/4 or 1/8 scale when the crop still has `size` pixels."""
    cache: bool | Count = False
    """Decode each image once, into a file that all workers share. A number is the shorter side that training images
    are kept at; `true` is the one that evaluation resizes to. Small crops then have less detail."""
    shuffle: bool = True
    """Off, every pass reads the training images in their own order."""
    balance: bool | Probability = False
    """Draw every class equally often. A number p draws a class of n images in proportion to n^(1 − p)."""
    max_unreadable: Probability = 0.05
    """Stop once more than this share of a set, and more than 5 of its images, could not be read. 0 allows none."""
    workers: Auto | Natural = "auto"
    """Loader processes for each training process. It never changes the result."""
    synthetic: Synthetic = Synthetic()

    @property
    def places(self) -> list[str]:
        """What `train` and `val` name."""
        named = [self.train, *(self.val.values() if isinstance(self.val, dict) else [self.val])]
        return [place for place in named if isinstance(place, str)]


class Jitter(Section):
    brightness: NonNegative = 0.0
    """Scale brightness by up to this much, either way. A bare number for `color_jitter` sets the first three."""
    contrast: NonNegative = 0.0
    """The same for contrast."""
    saturation: NonNegative = 0.0
    """The same for saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Turn the hue by up to this share of the colour wheel."""
    probability: Probability = 1.0
    """The share of images that are jittered."""

    @model_validator(mode="before")
    @classmethod
    def _from_strength(cls, value: Any) -> Any:
        return dict.fromkeys(["brightness", "contrast", "saturation"], value) if type(value) in (int, float) else value


class Erase(Section):
    probability: Probability = 0.0
    """The share of images that get a rectangle erased. A bare number for `erase` sets it."""
    area: AreaRange = (0.02, 1 / 3)
    """The rectangle's share of the image."""
    ratio: Range = (0.3, 1 / 0.3)
    """Its aspect ratio."""
    fill: Literal["noise", "mean"] = "noise"
    """Fill it with `noise` of the data's mean and std, or with the `mean`."""

    @model_validator(mode="before")
    @classmethod
    def _from_probability(cls, value: Any) -> Any:
        return {"probability": value} if type(value) in (int, float) else value


class Affine(Section):
    degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Rotate by up to this much, either way. A bare number for `affine` sets it."""
    shear: Annotated[float, Field(ge=0, lt=90)] = 0.0
    """Shear along both axes by up to this many degrees."""
    zoom: Range = (1.0, 1.0)
    """Scale by a factor in this range."""
    shift: Probability = 0.0
    """Move by up to this share of each side."""
    fill: Annotated[int, Field(ge=0, le=255)] = 0
    """The grey level of what comes into view."""

    @model_validator(mode="before")
    @classmethod
    def _from_degrees(cls, value: Any) -> Any:
        return {"degrees": value} if type(value) in (int, float) else value


class CustomTransform(Section):
    name: Code
    """`package.module:callable`, called once with `args`. What it returns maps a Pillow image to one of equal size."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Its keyword arguments."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Augment(Section):
    crop: Auto | Literal["resized", "padded", "shifted", "center"] = "auto"
    """A random `resized` crop; a random crop of the `padded` image; the `center`, as in evaluation; or that crop
    `shifted` to a random place.
    `auto` is `padded` up to 64 pixels, else `resized`; and `center` for the face networks, whose images are aligned,
    and with `model.freeze: backbone`, whose features are then computed once."""
    size: Count | None = None
    """Train a classifier on squares of this side, and use `data.size` only for evaluation."""
    interpolation: Interpolation | None = None
    """The filter in training. Default: `data.interpolation`."""
    crop_area: AreaRange = (0.35, 1.0)
    """The share of the image in a resized crop. Long runs from scratch usually start at 0.08."""
    crop_ratio: Range = (3 / 4, 4 / 3)
    """The aspect ratio of a resized crop, relative to that of `data.size`."""
    padding: Natural = 4
    """Black pixels added on each side before a padded crop."""
    flip: Probability = 0.5
    """The chance of a left-right flip. Set it to 0 for text and digits."""
    vertical_flip: Probability = 0.0
    """The chance of an upside-down flip."""
    affine: Affine = Affine()
    color_jitter: Jitter = Jitter()
    lighting: NonNegative = 0.0
    """Shift the colours along ImageNet's principal components, by this deviation. 0.1 is usual."""
    policy: Text | None = None
    """`randaugment`, `autoaugment`, `trivialaugment`, or a timm policy string such as `rand-m9-mstd0.5-inc1`."""
    custom: Several[CustomTransform] = ()
    """Your own transforms, applied after the policy."""
    erase: Erase = Erase()
    mixup: NonNegative = 0.0
    """Mixup's alpha; 0 is off."""
    cutmix: NonNegative = 0.0
    """CutMix's alpha; 0 is off."""
    mix_probability: Probability = 1.0
    """The share of updates that are mixed."""
    cutmix_share: Probability = 0.5
    """With both on, the share of mixed updates that use CutMix."""
    mix_partner: Literal["reversed", "shuffled"] = "reversed"
    """How samples are paired within their `norm_batch` group: with it `reversed`, or `shuffled`."""
    repeats: Count = 1
    """Repeated augmentation: each sample enters the stream this many times in a row, augmented anew."""

    @property
    def only_flips(self) -> bool:
        """Whether an image is at most mirrored."""
        drawn = (self.lighting, self.policy, self.custom, self.erase.probability, self.mixup, self.cutmix)
        return self.crop == "center" and not any(drawn) and (self.affine, self.color_jitter) == (Affine(), Jitter())
