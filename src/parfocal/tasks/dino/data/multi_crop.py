"""Several augmented views of one image: two global crops, then the local ones."""

import random

from PIL import Image

from parfocal.config.sections.augment import Augment
from parfocal.data.decode.pixels import Pixels
from parfocal.data.transforms.augmentation import custom_steps
from parfocal.data.transforms.crops import RandomCrops
from parfocal.data.transforms.distortions import ColorJitter, blurred, mirrored, solarized, with_saturation
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.tasks.dino.config import Views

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
        self._views, self._preprocessing = views, preprocessing
        crops = [(preprocessing.size, views.global_area)] * 2 + [(local_size, views.local_area)] * views.local_crops
        self._crops = RandomCrops(preprocessing, crops, augment.crop_ratio, scaled_decode)
        self._jitter, self._custom = ColorJitter(views.color_jitter), custom_steps(augment)

    def __call__(self, image: Image.Image) -> list[Pixels]:
        return [
            self._preprocessing.ordered(self._distorted(crop, view)) for view, crop in enumerate(self._crops(image))
        ]

    def _distorted(self, crop: Pixels, view: int) -> Pixels:
        views = self._views
        if random.random() < views.flip:
            crop = mirrored(crop)
        if random.random() < views.color_jitter.probability:
            crop = self._jitter(crop)
        if random.random() < views.grey:
            crop = with_saturation(crop, 0)
        if random.random() < views.blur[min(view, 2)]:
            crop = blurred(
                crop, random.uniform(*views.blur_radius) * min(self._preprocessing.size) / _SIZE_OF_BLUR_RADIUS
            )
        if view == 1 and random.random() < views.solarize:
            crop = solarized(crop)
        for step in self._custom:
            crop = step(crop)
        return crop
