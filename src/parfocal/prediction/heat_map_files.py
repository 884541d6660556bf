"""`predict --explain`: a picture for each image, under the same path inside one folder."""

import os
from pathlib import Path

from PIL import Image

from parfocal.core.errors import BadInputError
from parfocal.core.io.files import user_path
from parfocal.core.io.outputs import Output
from parfocal.data.decode.decoder import decode
from parfocal.data.decode.pixels import Decoded, as_pixels
from parfocal.prediction.heat_maps import Explainer, overlay, peak_in
from parfocal.prediction.images import Images
from parfocal.prediction.predictions import HeatMap


def explained(explainer: Explainer, images: Images, index: int) -> tuple[Image.Image, tuple[int, int]]:
    """The whole image under its heat map, and the peak."""
    steps = explainer.stream.preprocessing
    with images.open(index) as image:
        picture = decode(image, steps.channels, tones=steps.tones)
        heat = explainer.heat(steps(Decoded(as_pixels(picture)))[0])
        return overlay(picture, heat, steps), peak_in(heat, picture.size, steps)


class HeatMapFiles:
    def __init__(self, explainer: Explainer, images: Images, folder: str | os.PathLike[str], overwrite: bool) -> None:
        if (place := user_path(folder)).exists() and not place.is_dir():
            raise BadInputError(f"--explain: {place} is a file. Name a folder for the heat maps.")
        names = [Path(os.path.abspath(images.name(index))) for index in range(len(images))]  # noqa: PTH100 (links stay)
        root = os.path.commonpath([name.parent for name in names])
        self._explainer, self._images = explainer, images
        self._targets = [Output(place / f"{name.relative_to(root)}.png", "a heat map", overwrite) for name in names]
        for target in self._targets:
            target.check()

    def write(self, index: int) -> HeatMap:
        picture, peak = explained(self._explainer, self._images, index)
        with self._targets[index].staged() as trial:
            picture.save(trial)
        return HeatMap(self._targets[index].path, peak)
