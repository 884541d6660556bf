"""Images with detail of their own, for the tests of groups and near-duplicates."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from parfocal.config.loader import load_recipe
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.task_data import task_data


def scene(seed, side=64):
    """Blobs of several sizes, like a photo's."""
    random = np.random.RandomState(seed)
    layers = (Image.fromarray(random.randint(256, size=(cells, cells, 3), dtype=np.uint8)) for cells in (3, 8, 16))
    smooth = [np.asarray(layer.resize((side, side), Image.Resampling.BICUBIC), float) for layer in layers]
    return Image.fromarray(np.mean(smooth, 0).astype(np.uint8))


def shot(picture, seed):
    """Another frame of a burst."""
    random = np.random.RandomState(seed)
    (left, top), side = random.randint(6, size=2), picture.width - 5
    return ImageEnhance.Brightness(picture.crop((left, top, left + side, top + side))).enhance(random.uniform(0.8, 1.2))


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def write_scenes(paths, first_seed=0):
    for seed, path in enumerate(paths, first_seed):
        save(scene(seed, 32), path)


def splits_of(source, *overrides):
    recipe = load_recipe(source, overrides)
    return task_data(recipe.changed(data=locate_splits(recipe)), (8, 8)).open()


def names(images):
    return [str(Path(images.name(index)).relative_to(Path.cwd())) for index in range(len(images))]
