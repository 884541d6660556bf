import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision.transforms import RandomResizedCrop

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.core.seeding import seed_globals
from parfocal.data.decode.decoder import decode
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.crops import random_box
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.training.setup.assembly import assemble
from parfocal.training.setup.defaults import resolve_inputs

from support import TINY_CNN


def resolved(**overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    recipe, _ = resolve_inputs(load_recipe("synthetic", keys), trust_code=False)
    return recipe, Preprocessing.from_recipe(recipe.data)


def augmentation(**overrides):
    recipe, preprocessing = resolved(**{"data__size": 32, "data__crop_fraction": 1} | overrides)
    return Augmentation(recipe.augment, preprocessing, recipe.data.scaled_decode)


def noise(width, height):
    return Image.fromarray(np.random.RandomState(width).randint(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file)


def network_input(preprocessing, image):
    return Normalizer(preprocessing)(torch.from_numpy(preprocessing(image)[0].copy()).permute(2, 0, 1))


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224", "convnext_tiny.fb_in22k_ft_in1k_384"])
@pytest.mark.parametrize("size", [(500, 333), (241, 777), (40, 31)])
def test_the_default_preprocessing_is_timms_for_that_model(name, size):
    import timm

    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    expected = create_transform(**config)(noise(*size))
    torch.testing.assert_close(network_input(resolved(model__name=name)[1], noise(*size)), expected, atol=1e-5, rtol=0)


def test_bgr_reverses_the_channels_with_their_statistics():
    rgb, bgr = (network_input(resolved(data__channel_order=order)[1], noise(50, 60)) for order in ("rgb", "bgr"))
    assert torch.equal(bgr, rgb.flip(0))


def test_one_channel_with_given_statistics():
    preprocessing = resolved(data__channels=1, data__mean=0.2, data__std=0.4, data__size=[4, 6])[1]
    torch.testing.assert_close(
        network_input(preprocessing, Image.new("RGB", (9, 9), "white")), torch.full((1, 4, 6), 2.0)
    )


@pytest.mark.parametrize(("mean", "message"), [([0.5, 0.5], "has 2 numbers"), ([123.7, 116.3, 103.5], "by 255")])
def test_wrong_statistics_are_refused(mean, message):
    with pytest.raises(BadInputError, match=message):
        resolved(data__mean=mean)


@pytest.mark.parametrize("size", [(1, 1), (1, 60000), (3000, 2)])
@pytest.mark.parametrize("crop", ["resized", "padded", "center"])
def test_tiny_and_thin_images_come_out_at_size(size, crop):
    assert augmentation(augment__crop=crop)(saved(Image.new("L", size), "JPEG"))[0].shape == (32, 32, 3)


def test_random_boxes_are_spread_as_torchvisions():
    seed_globals(0)
    ours = np.array([random_box(300, 200, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    image = Image.new("L", (300, 200))
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])[
        :, [1, 0, 3, 2]
    ]
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], rtol=0.06)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("crop", ["resized", "center"])
def test_scaled_decoding_crops_the_same_place(orientation, crop):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo, results = noise(8, 6).resize((1203, 797), Image.Resampling.BICUBIC), []
    for scaled in (True, False):
        random.seed(3)
        results.append(augmentation(augment__crop=crop, data__scaled_decode=scaled)(saved(photo, "JPEG", exif=exif))[0])
    assert 0 < np.abs(results[0].astype(int) - results[1]).mean() < 2.5


def test_flips_and_padded_crops_move_the_pixels_and_nothing_else():
    image, plain = noise(32, 32), {"augment__crop": "center", "augment__flip": 0}
    assert np.array_equal(augmentation(**plain | {"augment__flip": 1})(image)[0], np.fliplr(image))
    assert np.array_equal(augmentation(**plain, augment__vertical_flip=1)(image)[0], np.flipud(image))
    padded, transform = np.pad(image, [(1, 1), (1, 1), (0, 0)]), augmentation(augment__flip=0, augment__padding=1)
    random.seed(0)
    seen = {transform(image)[0].tobytes() for _ in range(100)}
    assert seen == {padded[top : top + 32, left : left + 32].tobytes() for top in range(3) for left in range(3)}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "setting",
    [
        {"augment__policy": "randaugment"},
        {"augment__policy": "rand-m7-n3"},
        {"augment__policy": "autoaugment"},
        {"augment__policy": "trivialaugment"},
        {"augment__color_jitter": 0.4},
        {"augment__erase": 1},
    ],
)
def test_each_augmentation_varies_with_the_seed_and_only_with_it(setting, channels):
    transform = augmentation(augment__crop="center", augment__flip=0, data__channels=channels, **setting)

    def outcomes():
        return [(seed_globals(seed), transform(noise(32, 32))[0].tobytes())[1] for seed in range(40)]

    assert outcomes() == outcomes()
    assert len(set(outcomes())) > 10


def test_erasing_fills_one_box_with_the_mean():
    erase = {"probability": 1, "area": [0.25, 0.25], "ratio": [1, 1], "fill": "mean"}
    (pixels,) = augmentation(augment__crop="center", augment__erase=erase, data__mean=0.4)(Image.new("RGB", (32, 32)))
    assert dict(zip(*np.unique(pixels, return_counts=True), strict=True)) == {0: 768 * 3, 102: 256 * 3}


def test_the_users_transform_is_applied_and_checked():
    assert (
        augmentation(augment__crop="center", augment__custom="support.user_code:invert")(Image.new("RGB", (9, 9)))[
            0
        ].min()
        == 255
    )
    with pytest.raises(BadInputError, match="size it got"):
        augmentation(augment__custom="support.user_code:shrink")(noise(9, 9))
    with pytest.raises(BadInputError, match="Did you mean 'randaugment'"):
        augmentation(augment__policy="randaugmnet")


def test_decoding_turns_scales_and_flattens():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(saved(noise(3, 2), "PNG", exif=exif), 3), np.rot90(noise(3, 2), -1))
    deep = Image.fromarray(np.array([[0, 32896, 65535]], np.uint16))
    assert np.asarray(decode(saved(deep, "PNG"), 1)).tolist() == [[0, 128, 255]]
    assert decode(saved(Image.new("RGBA", (1, 1), (0, 0, 0, 51)), "PNG"), 3).getpixel((0, 0)) == (204, 204, 204)
    assert decode(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), 3).getpixel((0, 0)) == (0, 255, 255)


def test_an_affine_change_fills_with_its_grey_level():
    augment = {"crop": "center", "affine": {"zoom": [0.5, 0.5], "fill": 200}}
    (pixels,) = assemble(load_recipe("synthetic", TINY_CNN | {"augment": augment})).transform(
        Image.new("RGB", (16, 16))
    )
    assert ((pixels[..., 0] == 0).sum(), pixels[0, 0].tolist()) == (64, [200] * 3)
