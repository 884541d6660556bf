"""Decoding, resizing and distorting arrays give what Pillow and torchvision give."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import functional

from parfocal.config.sections.augment import Jitter
from parfocal.data.decode.decoder import decode
from parfocal.data.decode.jpeg import decode_jpeg
from parfocal.data.decode.pixels import Decoded, as_image, as_pixels, decode_pixels
from parfocal.data.transforms import distortions
from parfocal.data.transforms.crops import CenterCrop, resized
from parfocal.data.transforms.preprocessing import Preprocessing


def picture(channels=3, size=(83, 61)):
    coarse = np.random.RandomState(0).randint(256, size=(15, 20, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR).convert("L" if channels == 1 else "RGB")


def jpeg(image, orientation=1, **options):
    (exif := Image.Exif())[0x0112] = orientation
    image.save(file := io.BytesIO(), "JPEG", exif=exif, **options)
    return file.getvalue()


def difference(ours, theirs):
    assert ours.shape == as_pixels(theirs).shape
    return np.abs(ours.astype(int) - as_pixels(theirs))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("RGB", 1), ("L", 3), ("L", 1), ("CMYK", 3)])
def test_a_jpeg_decodes_as_in_pillow(mode, channels, orientation):
    data = jpeg(picture().convert(mode), orientation, progressive=orientation % 2)
    for shrink in (1, 3, 9):
        ours, theirs = (read(Image.open(io.BytesIO(data)), channels, shrink) for read in (decode_pixels, decode))
        assert difference(ours, theirs).max() <= 1


def test_a_truncated_jpeg_is_refused_and_a_harmless_flaw_is_not():
    data = jpeg(picture())
    with pytest.raises(OSError, match="truncated"):
        decode_pixels(Image.open(io.BytesIO(data[:-300])), 3)
    padded = Image.open(io.BytesIO(data[:-2] + bytes(40) + data[-2:]))
    assert difference(decode_pixels(padded, 3), Image.open(io.BytesIO(data))).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(20, 31), (90, 70), (1, 1)])
def test_resizing_is_pillows(size, interpolation, channels):
    theirs = picture(channels).crop((5, 3, 75, 60)).resize(size[::-1], Image.Resampling[interpolation.upper()])
    assert difference(resized(as_pixels(picture(channels))[3:60, 5:75], size, interpolation), theirs).max() <= 2


def test_a_decoded_image_serves_pillow_too():
    assert np.array_equal(Decoded(as_pixels(picture())).rotate(30), picture().rotate(30))
    assert np.array_equal(decode_pixels(Decoded(as_pixels(picture())), 1), as_pixels(picture(1)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "amounts", "most"),
    [("brightness", (0.6, 1.4), 1), ("contrast", (0.6, 1.4), 1), ("saturation", (0, 1.4), 1), ("hue", (-0.1, 0.3), 9)],
)
def test_colour_changes_are_torchvisions(name, amounts, most, channels):
    """A hue has 256 levels, each of which is up to 6 of a channel."""
    pixels = as_pixels(picture(channels))
    for amount in amounts:
        exact = getattr(functional, f"adjust_{name}")(torch.tensor(pixels).permute(2, 0, 1) / 255, amount)
        errors = np.abs(getattr(distortions, f"with_{name}")(pixels, amount) - 255 * exact.permute(1, 2, 0).numpy())
        assert (errors.max() <= most, errors.mean() < 1) == (True, True)


@pytest.mark.parametrize("channels", [1, 3])
def test_blur_solarizing_and_shifts(channels):
    pixels = as_pixels(picture(channels))
    assert difference(distortions.blurred(pixels, 1.7), functional.gaussian_blur(as_image(pixels), 13, 1.7)).max() <= 1
    assert difference(distortions.solarized(pixels), ImageOps.solarize(as_image(pixels))).max() == 0
    colour = as_pixels(picture())
    assert np.array_equal(distortions.shifted(colour, [90, -80, 0]), (colour + np.array([90, -80, 0])).clip(0, 255))


def test_jitter_draws_its_factors_over_the_whole_range():
    random.seed(0)
    jitter = distortions.ColorJitter(Jitter(brightness=0.5))
    levels = [jitter(np.full((2, 2, 3), 100, np.uint8))[0, 0, 0] for _ in range(500)]
    assert (min(levels), np.mean(levels), max(levels)) == pytest.approx((50, 100, 150), abs=3)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("shrink", [1, 2, 8])
def test_a_jpeg_decoded_only_so_far_has_the_same_rows_and_a_cut_one_still_fails(options, shrink):
    noise = np.random.RandomState(0).randint(256, size=(301, 150, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", **options)
    whole = np.asarray(decode(Image.open(file), 3, shrink))
    for rows in (1, 47, 48, 200, 301):
        pixels, kept = decode_pixels(Image.open(file), 3, shrink, rows), rows // shrink + 1
        assert pixels.shape == whole.shape
        assert np.array_equal(pixels[:kept], whole[:kept])
    assert decode_jpeg(file.getvalue(), (150, 301), 3, shrink, 47) is not None
    with pytest.raises(OSError, match="truncated"):
        decode_pixels(Image.open(io.BytesIO(file.getvalue()[:-500])), 3, shrink, 47)


def test_a_resized_picture_keeps_its_channels_together():
    assert resized(np.zeros((40, 50, 3), np.uint8)[3:30, 5:], (16, 16), "bicubic").flags.c_contiguous


@pytest.mark.parametrize("resize", ["shortest", "squash"])
def test_a_jpegs_centre_is_evaluations_to_within_rounding_and_exactly_so_for_a_stored_run(resize):
    Image.fromarray(np.random.RandomState(0).randint(256, size=(130, 171, 3), dtype=np.uint8)).save("photo.jpg")
    keys = {"size": (80, 80), "resize_to": (91, 91), "channels": 3, "channel_order": "rgb", "mean": (0,), "std": (1,)}
    steps = Preprocessing(resize=resize, interpolation="bicubic", **keys)
    fast, stored = (
        CenterCrop(steps, True, by_pillow)(Image.open("photo.jpg")).astype(int) for by_pillow in (False, True)
    )
    assert np.array_equal(stored, steps.fitted(Image.open("photo.jpg")))
    assert np.abs(fast - stored).max() <= 2
