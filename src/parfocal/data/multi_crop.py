"""Several augmented views of one image: two global crops, then the local ones."""

import random

from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms

from parfocal.data.augmentation import custom_steps
from parfocal.data.cropping import Box, cut_out, random_box
from parfocal.data.decoding import decode, is_jpeg, upright_jpeg_size
from parfocal.data.preprocessing import Pixels, Preprocessing
from parfocal.recipe.data import Augment
from parfocal.recipe.dino import Views

_SIZE_OF_BLUR_RADIUS = 224


class MultiCrop:
    def __init__(
        self,
        views: Views,
        augment: Augment,
        preprocessing: Preprocessing,
        local_size: tuple[int, int],
        scaled_decode: bool,
    ) -> None:
        self._views, self._preprocessing, self._scaled_decode = views, preprocessing, scaled_decode
        self._crops = [(preprocessing.size, views.global_area)] * 2 + [
            (local_size, views.local_area)
        ] * views.local_crops
        self._ratio, self._custom = augment.crop_ratio, custom_steps(augment)
        # Saturation and hue do nothing to grey images, and take time.
        unused = {"probability"} | ({"saturation", "hue"} if preprocessing.channels == 1 else set())
        self._jitter = transforms.ColorJitter(**views.color_jitter.model_dump(exclude=unused))

    def __call__(self, image: Image.Image) -> list[Pixels]:
        is_scalable = self._scaled_decode and is_jpeg(image)
        picture = image if is_scalable else decode(image, self._preprocessing.channels)
        whole = upright_jpeg_size(image) if is_scalable else picture.size
        boxes = [self._box(whole, size, area) for size, area in self._crops]
        if is_scalable:  # decoded once, at the scale that the most demanding crop allows
            shrink = min(
                min(box[2] // size[1], box[3] // size[0]) for box, (size, _) in zip(boxes, self._crops, strict=True)
            )
            picture = decode(image, self._preprocessing.channels, shrink)
        crops = (
            cut_out(picture, whole, box, size, self._preprocessing.filter)
            for box, (size, _) in zip(boxes, self._crops, strict=True)
        )
        return [self._preprocessing.pixels(self._distorted(crop, view)) for view, crop in enumerate(crops)]

    def _box(self, whole: tuple[int, int], size: tuple[int, int], area: tuple[float, float]) -> Box:
        aspect = size[1] / size[0]
        return random_box(*whole, area, (self._ratio[0] * aspect, self._ratio[1] * aspect))

    def _distorted(self, crop: Image.Image, view: int) -> Image.Image:
        views = self._views
        if random.random() < views.flip:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if random.random() < views.color_jitter.probability:
            crop = self._jitter(crop)
        if random.random() < views.grey:
            crop = crop.convert("L").convert(crop.mode)
        if random.random() < views.blur[min(view, 2)]:
            scale = min(self._preprocessing.size) / _SIZE_OF_BLUR_RADIUS
            crop = crop.filter(ImageFilter.GaussianBlur(random.uniform(*views.blur_radius) * scale))
        if view == 1 and random.random() < views.solarize:
            crop = ImageOps.solarize(crop)
        for step in self._custom:
            crop = step(crop)
        return crop
