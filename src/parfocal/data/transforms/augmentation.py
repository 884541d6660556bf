"""The transform of one training image. It draws from the global generators, which the loader seeds per sample."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from timm.data import auto_augment
from torchvision import transforms

from parfocal.config.recipe import Recipe
from parfocal.config.sections.augment import Affine, Augment, CustomTransform, Erase
from parfocal.core.callables import import_callable
from parfocal.core.errors import BadInputError, first_line, suggestion
from parfocal.data.decode.pixels import Pixels, as_image, as_pixels
from parfocal.data.transforms.crops import CenterCrop, PaddedCrop, RandomCrops, ShiftedCrop, WholeCrop
from parfocal.data.transforms.distortions import ColorJitter, mirrored, shifted, upside_down
from parfocal.data.transforms.preprocessing import Preprocessing

Step = Callable[[Pixels], Pixels]
PillowStep = Callable[[Image.Image], Image.Image]

_POLICIES = {"randaugment": "rand-m9-mstd0.5-inc1", "autoaugment": "original", "trivialaugment": ""}
_ERASE_TRIES = 10
_COLOUR_COMPONENTS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_EIGENVALUES = (55.46, 4.794, 1.148)
"""Of ImageNet's colour components, which are the columns above (Krizhevsky et al., 2012)."""


class Augmentation:
    """Crop, flip, affine, colour jitter, lighting, policy, the user's own transforms, erasing: in this order."""

    def __init__(
        self, augment: Augment, preprocessing: Preprocessing, scaled_decode: bool, by_pillow: bool = False
    ) -> None:
        self.preprocessing = preprocessing = preprocessing.for_training(augment)
        self.settings = augment
        center = CenterCrop(preprocessing, scaled_decode, by_pillow)
        box = (preprocessing.size, augment.crop_area)
        crops: dict[str, Callable[[Image.Image], Pixels]] = {
            "resized": RandomCrops(preprocessing, [box], augment.crop_ratio, scaled_decode).first,
            "padded": PaddedCrop(center, augment.padding),
            "shifted": ShiftedCrop(preprocessing),
            "whole": WholeCrop(center),
            "center": center,
        }
        self._crop = crops[augment.crop]
        self._steps: list[Step] = []
        if augment.flip != "auto" and augment.flip:
            self._steps.append(_Sometimes(augment.flip, mirrored))
        if augment.vertical_flip:
            self._steps.append(_Sometimes(augment.vertical_flip, upside_down))
        if (affine := augment.affine) != Affine():
            self._steps.append(_with_chance(affine.probability, _InPillow(_RandomAffine(affine))))
        if any(augment.color_jitter.model_dump(exclude={"probability"}).values()):
            self._steps.append(_Sometimes(augment.color_jitter.probability, ColorJitter(augment.color_jitter)))
        if augment.lighting and preprocessing.channels == 3:
            self._steps.append(_Lighting(augment.lighting))
        if augment.policy is not None:
            self._steps.append(_InPillow(_policy(augment.policy, preprocessing)))
        self._steps += custom_steps(augment)

    @classmethod
    def of(cls, recipe: Recipe, preprocessing: Preprocessing) -> Self:
        """That of a resolved recipe."""
        return cls(recipe.augment, preprocessing, recipe.data.scaled_decode, recipe.train.is_of_first_release)

    def __call__(self, image: Image.Image) -> tuple[Pixels]:
        pixels = self._crop(image)
        for step in self._steps:
            pixels = step(pixels)
        pixels = self.preprocessing.ordered(pixels)
        if random.random() < self.settings.erase.probability:
            pixels = _erased(pixels, self.settings.erase, self.preprocessing)
        return (pixels,)


def custom_steps(augment: Augment) -> list[Step]:
    return [_with_chance(custom.probability, _InPillow(_Custom(custom))) for custom in augment.custom]


def _with_chance(probability: float, step: Step) -> Step:
    """A certain step draws nothing, which keeps the later draws of stored runs."""
    return step if probability == 1 else _Sometimes(probability, step)


@dataclass(frozen=True)
class _Sometimes:
    probability: float
    step: Step

    def __call__(self, pixels: Pixels) -> Pixels:
        return self.step(pixels) if random.random() < self.probability else pixels


@dataclass(frozen=True)
class _InPillow:
    step: PillowStep

    def __call__(self, pixels: Pixels) -> Pixels:
        return as_pixels(self.step(as_image(pixels)))


@dataclass(frozen=True)
class _RandomAffine:
    """torchvision's, whose draws through tensors take longer than a small image's transform."""

    settings: Affine

    def __call__(self, picture: Image.Image) -> Image.Image:
        settings = self.settings
        angle, *shear = (random.uniform(-most, most) for most in (settings.degrees, settings.shear, settings.shear))
        shift = [round(random.uniform(-1, 1) * settings.shift * side) for side in picture.size]
        zoom, mode = random.uniform(*settings.zoom), transforms.InterpolationMode.BILINEAR
        return transforms.functional.affine(picture, angle, shift, zoom, shear, mode, settings.fill)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Lighting:
    deviation: float

    def __call__(self, pixels: Pixels) -> Pixels:
        return shifted(pixels, (_COLOUR_COMPONENTS * _EIGENVALUES @ np.random.normal(0, self.deviation, 3)).tolist())


class _Custom:
    """A user's transform. Its faults are the recipe's, and must not pass for unreadable images."""

    def __init__(self, custom: CustomTransform) -> None:
        self._subject = f"augment.custom: {custom.name}"
        factory = import_callable(custom.name, "augment.custom")
        try:
            self._step = factory(**custom.args)
        except Exception as error:
            raise BadInputError(f"{self._subject} cannot be made from its args: {first_line(error)}") from error

    def __call__(self, picture: Image.Image) -> Image.Image:
        try:
            result = self._step(picture)
        except Exception as error:
            raise BadInputError(f"{self._subject} failed: {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(result, Image.Image) or result.size != picture.size:
            raise BadInputError(f"{self._subject} must return a Pillow image of the size it got, {picture.size}.")
        return result if result.mode == picture.mode else result.convert(picture.mode)


def _policy(name: str, preprocessing: Preprocessing) -> PillowStep:
    config, fill = _POLICIES.get(name.lower(), name), preprocessing.fill
    if not config:
        mode = transforms.InterpolationMode.BILINEAR
        return transforms.TrivialAugmentWide(interpolation=mode, fill=list(fill))  # type: ignore[no-any-return]
    settings = {
        "translate_const": int(0.45 * min(preprocessing.size)),
        "img_mean": fill,
        # Pillow's affine transforms have no Lanczos filter.
        "interpolation": Image.Resampling.BICUBIC if preprocessing.interpolation == "lanczos" else preprocessing.filter,
    }
    is_random = re.match(r"rand(-|$)", config) is not None
    make = auto_augment.rand_augment_transform if is_random else auto_augment.auto_augment_transform
    try:
        if not re.fullmatch(r"\w+(-[a-z]+\d[\w.]*|-mstdinf)*", config):  # timm passes over a part without a number
            raise ValueError(config)
        return make(config, settings)  # type: ignore[no-any-return]
    except (AssertionError, ValueError) as error:
        raise BadInputError(
            f"augment.policy: {name!r} is unknown.{suggestion(name, _POLICIES)} Choose {', '.join(_POLICIES)}, "
            "or a timm policy string such as rand-m9-mstd0.5-inc1."
        ) from error


def _erased(pixels: Pixels, erase: Erase, preprocessing: Preprocessing) -> Pixels:
    height, width, channels = pixels.shape
    for _ in range(_ERASE_TRIES):
        area = height * width * random.uniform(*erase.area)
        aspect = math.exp(random.uniform(math.log(erase.ratio[0]), math.log(erase.ratio[1])))
        box_height, box_width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if box_height < height and box_width < width:
            top, left = random.randint(0, height - box_height), random.randint(0, width - box_width)
            fill = np.array(preprocessing.mean)
            if erase.fill == "noise":
                fill = fill + np.random.standard_normal((box_height, box_width, channels)) * preprocessing.std
            pixels = pixels.copy()
            pixels[top : top + box_height, left : left + box_width] = np.rint(fill * 255).clip(0, 255)
            break
    return pixels
