"""Small images are kept in memory and augmented by the batch. Both against the plain way."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from parfocal.config.loader import load_recipe
from parfocal.config.sections.augment import Augment
from parfocal.data.batches import Order, TrainingBatches
from parfocal.data.caches.memory import cached_in_memory
from parfocal.data.decode.pixels import Decoded
from parfocal.data.loader import Loader
from parfocal.data.readers import open_dataset
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.batched import BatchedAugmentation
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.training.setup.assembly import assemble

from support import TINY_CNN

FILES = {
    "a.png": ("RGB", (24, 24)),
    "b.png": ("RGB", (17, 22)),
    "c.png": ("L", (24, 24)),
    "d.jpg": ("RGB", (24, 20)),
    "e.png": ("RGBA", (24, 24)),
    "f.jpg": ("RGB", (90, 70)),
    "g.png": ("P", (9, 9)),
}
JITTER = {"brightness": 0.4, "contrast": 0.9, "saturation": 1.0, "probability": 0.8}


@pytest.fixture
def images():
    Path("set/one").mkdir(parents=True)
    random, turned = np.random.RandomState(0), Image.Exif()
    turned[0x0112] = 6
    for name, (mode, size) in FILES.items():
        picture = Image.fromarray(random.randint(256, size=(*size[::-1], 4), dtype=np.uint8))
        picture.convert(mode).save(f"set/one/{name}", exif=turned)
    return open_dataset(Path("set"))


def augmentation(augment, **keys):
    usual = {"size": (16, 20), "resize": "squash", "resize_to": (16, 20), "interpolation": "bicubic", "channels": 3}
    steps = Preprocessing(**usual | {"channel_order": "rgb", "mean": (0.5,), "std": (0.5,)} | keys)
    return Augmentation(Augment.model_validate({"crop": "resized", "flip": 0.5} | augment), steps, scaled_decode=True)


def pixels(images, transform, rows=range(70), batched=False):
    own = BatchedAugmentation.of(transform) if batched else None
    assert batched == bool(own)
    return TrainingBatches(images, transform, Order(len(images), 0), 70, rows, batched=own)[1].images[0].int()


@pytest.mark.parametrize(
    ("augment", "keys", "most"),
    [
        ({"crop_area": [0.05, 1.0], "vertical_flip": 0.5}, {}, 2),
        ({"flip": 0}, {"interpolation": "bilinear", "channel_order": "bgr"}, 2),
        ({"color_jitter": JITTER}, {}, 6),
        ({"color_jitter": JITTER}, {"channels": 1}, 6),
    ],
)
def test_a_batch_is_augmented_as_its_images_are_one_by_one(images, augment, keys, most):
    transform = augmentation(augment, **keys)
    together = pixels(images, transform, batched=True)
    apart = (together - pixels(images, transform)).abs()
    assert apart.max() <= most
    assert apart.float().mean() < 0.1
    parts = [pixels(images, transform, rows, batched=True) for rows in (range(1), range(1, 6), range(6, 70))]
    assert torch.equal(torch.cat(parts), together)


@pytest.mark.parametrize("augment", [{"crop": "padded"}, {"policy": "randaugment"}, {"color_jitter": {"hue": 0.1}}])
def test_what_it_cannot_do_is_done_one_by_one(augment):
    assert BatchedAugmentation.of(augmentation(augment)) is None


def test_a_run_that_began_with_the_first_release_is_not_batched(photos, monkeypatch):
    assembly = assemble(load_recipe(photos, TINY_CNN | {"augment.crop": "resized"}))
    monkeypatch.setattr(Loader, "load", lambda _, batches, __: batches)
    stored = replace(assembly, recipe=assembly.recipe.changed(train={"masks": "auto"}))
    assert [bool(one.load(Loader(0), range(8), range(1)).batched) for one in (assembly, stored)] == [True, False]


@pytest.mark.parametrize("augment", [{"crop": "resized"}, {"crop": "whole"}])
@pytest.mark.parametrize("keys", [{}, {"channels": 1}, {"size": (8, 8), "resize_to": (8, 8), "background": (0, 9, 0)}])
def test_remembering_changes_no_pixel(images, augment, keys):
    transform = augmentation(augment, **keys)
    kept = cached_in_memory(images, min(transform.preprocessing.size))
    expected = pixels(images, transform)
    for _ in range(2):
        assert torch.equal(pixels(kept, transform), expected)
    assert torch.equal(pixels(pickle.loads(pickle.dumps(kept)), transform), expected)


def test_what_a_worker_decoded_is_not_read_again(images):
    kept = cached_in_memory(images, 16)
    batches = TrainingBatches(kept, augmentation({}), Order(len(kept), 0), len(kept), range(len(kept)))
    list(Loader(1).load(batches, range(1)))
    for name in "a.png", "b.png", "c.png", "d.jpg":
        Path("set/one", name).unlink()
    assert [isinstance(kept.open(index), Decoded) for index in range(len(kept))] == [True] * 4 + [False] * 3
