"""`predict --explain`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.prediction.model import Model
from parfocal.prediction.stream import Stream
from parfocal.tasks.classify.model import ClassifierMetadata

_STEPS = {"interpolation": "bilinear", "channels": 3, "channel_order": "rgb", "mean": (0,) * 3, "std": (1,) * 3}


def spot_finder(**geometry):
    """It says `defect` by the reddest pixel."""
    steps = Preprocessing(**_STEPS, **geometry)

    def network(pixels):
        redness = (pixels[..., 0] / 20 - pixels[..., 1] / 20).max((1, 2))
        return [np.stack([redness, 0 * redness + 3], 1)] * 2

    metadata = ClassifierMetadata(classes=("defect", "sound"), preprocessing=steps, network="", network_args={})
    return Model("spots", Path(), metadata, Stream(network, steps, 16))


@pytest.mark.parametrize(
    "geometry",
    [
        {"resize": "squash", "size": (48, 64), "resize_to": (48, 64)},
        {"resize": "shortest", "size": (64, 64), "resize_to": (72, 72)},
    ],
)
def test_the_peak_and_the_brightest_pixel_lie_on_what_decided(geometry):
    random = np.random.RandomState(0)
    images, corners = np.full((8, 120, 180, 3), 90, np.uint8), random.randint((40, 10), (130, 100), (8, 2))
    for image, (x, y) in zip(images, corners, strict=True):
        image[y : y + 10, x : x + 10] = 250, 20, 20
    for one, corner in zip(spot_finder(**geometry).predict(images, explain="heat"), corners, strict=True):
        picture = np.asarray(Image.open(one.heat_map.path).convert("L"))
        brightest = np.unravel_index(picture.argmax(), picture.shape)[::-1]
        assert (one.label, picture.shape) == ("defect", (120, 180))
        assert np.abs(np.array([one.heat_map.peak, brightest]) - corner - 4.5).max() <= 5


def test_images_of_one_name_stay_apart_and_no_file_of_the_user_is_replaced(run, photos):
    images = [photos / "val/red/0.jpg", photos / "val/blue/0.jpg"]
    for gallery in (None, photos / "train"):
        maps = [one.heat_map.path for one in parfocal.predict(run.run, images, explain="heat", gallery=gallery)]
        assert maps == [Path("heat/red/0.jpg.png"), Path("heat/blue/0.jpg.png")]
    maps[1].write_text("mine")
    with pytest.raises(BadInputError, match="would overwrite"):
        parfocal.predict(run.run, images, explain="heat")
