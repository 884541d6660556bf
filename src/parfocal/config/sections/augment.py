"""The section `augment`."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from parfocal.config.sections.data import Interpolation
from parfocal.config.sections.fields import (
    AreaRange,
    Auto,
    Code,
    Count,
    Natural,
    NonNegative,
    Probability,
    Range,
    Section,
    Several,
    Share,
    Text,
)


class Jitter(Section):
    SHORT_FORMS = ({"type": "number"},)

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
    SHORT_FORMS = ({"type": "number"},)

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
    SHORT_FORMS = ({"type": "number"},)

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
    probability: Probability = 1.0
    """The share of images that are changed."""

    @model_validator(mode="before")
    @classmethod
    def _from_degrees(cls, value: Any) -> Any:
        return {"degrees": value} if type(value) in (int, float) else value


class CustomTransform(Section):
    SHORT_FORMS = ({"type": "string"},)

    name: Code
    """`package.module:callable`, called once with `args`. What it returns maps a Pillow image to one of equal size."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Its keyword arguments."""
    probability: Probability = 1.0
    """The share of images that it gets."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Augment(Section):
    crop: Auto | Literal["resized", "padded", "shifted", "center", "whole"] = "auto"
    """A random `resized` crop; a random crop of the `padded` image; the `center`, as in evaluation; that crop
    `shifted` to a random place; or the `whole` of it, up to a fifth smaller and at a random place.
    `auto` is `whole`, unless the training images show that cropping is harmless, or `crop_area`, `crop_ratio` or
    `padding` is changed: then `padded` up to 64 pixels, else `resized`. It is `center` for the face networks, whose
    images are aligned, and with `model.freeze: backbone`, whose features are then computed once."""
    size: Count | tuple[Count, Count] | None = None
    """Train a classifier at this size, and use `data.size` only for evaluation."""
    resize: Literal["shortest", "squash"] | None = None
    """For a `center`, `shifted` or `padded` crop in training. Default: `data.resize`."""
    crop_fraction: Share | None = None
    """Likewise. Default: `data.crop_fraction`."""
    interpolation: Interpolation | None = None
    """The filter in training. Default: `data.interpolation`."""
    crop_area: AreaRange = (0.35, 1.0)
    """The share of the image in a resized crop. Long runs from scratch usually start at 0.08."""
    crop_ratio: Range = (3 / 4, 4 / 3)
    """The aspect ratio of a resized crop, relative to that of `data.size`."""
    padding: Natural = 4
    """Black pixels added on each side before a padded crop."""
    flip: Auto | Probability = "auto"
    """The chance of a left-right flip. `auto` is 0.5 if the training images show that a mirror image keeps its class,
    and for the face networks; else 0."""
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
    """The share of steps that are mixed."""
    cutmix_share: Probability = 0.5
    """With both on, the share of mixed steps that use CutMix."""
    mix_partner: Literal["reversed", "shuffled"] = "reversed"
    """How samples are paired within their group: with it `reversed`, or `shuffled`."""
    mix_group: Count | None = None
    """The samples in such a group, all of which a replica must load. Default: `train.norm_batch` where you set that,
    else the largest divisor of the batch from 8 to 32."""
    repeats: Count = 1
    """Repeated augmentation: each sample enters the stream this many times in a row, augmented anew."""

    def shapes_crop(self, defaults: "Augment") -> bool:
        """Whether a key that shapes a random crop is changed, which asks for such a crop."""
        return any(getattr(self, key) != getattr(defaults, key) for key in ("crop_area", "crop_ratio", "padding"))

    @property
    def only_flips(self) -> bool:
        """Whether an image is at most mirrored."""
        drawn: tuple[object, ...] = (
            self.lighting,
            self.policy,
            self.custom,
            self.erase.probability,
            self.mixup,
            self.cutmix,
        )
        drawn += (self.resize, self.crop_fraction)
        return self.crop == "center" and not any(drawn) and (self.affine, self.color_jitter) == (Affine(), Jitter())
