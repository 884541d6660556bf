"""The loader on one core, beside timm's and lightly's, in one run.

    python benchmarks/loading.py PHOTOS [--rounds 3]

PHOTOS holds `train/` with class folders. The larger JPEGs are mosaics of those photos, so that they have real detail.
Both sides decode, cut a random box with an antialiased bicubic filter, flip, and stack a batch of bytes.
"""

import argparse
import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

from measuring import ONE_THREAD, called, compare, heading, timed_steps
from PIL import Image

BATCH, GPU_RATE = 16, 3000


def ours(folder, batches, settings):
    from parfocal.config.loader import load_recipe
    from parfocal.data.loader import Loader
    from parfocal.training.setup.assembly import assemble

    usual = {"model.name": "vit_tiny_patch16_224", "model.pretrained": False, "data.val": 0, "train.batch_size": BATCH}
    assembly = assemble(load_recipe(folder, usual | settings))
    assembly.fill_caches()
    return timed_steps(lambda _: None, assembly.load(Loader(0), range(BATCH), range(10**6)), batches, BATCH)


def mosaics(photos, folder, size, tile, count, quality):
    pictures = itertools.cycle(sorted(photos.glob("*/*")))
    for number in range(count):
        canvas = Image.new("RGB", size)
        for corner in itertools.product(range(0, size[0], tile[0]), range(0, size[1], tile[1])):
            canvas.paste(Image.open(next(pictures)).resize(tile, Image.Resampling.BICUBIC), corner)
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        canvas.save(folder / str(number % 2) / f"{number}.jpg", quality=quality)
    kilobytes = sum(path.stat().st_size for path in folder.glob("*/*")) / count / 1000
    return f"{size[0]} × {size[1]}, {kilobytes:,.0f} kB", folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    photos, alone = options.photos.resolve() / "train", partial(partial, called, **ONE_THREAD)
    heading()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PARFOCAL_CACHE"] = f"{scratch}/cache"
        medium = mosaics(photos, Path(scratch, "medium"), (500, 375), (250, 188), 400, 95)
        large = mosaics(photos, Path(scratch, "large"), (4000, 3000), (500, 375), 16, 90)
        for (title, folder), batches, cached in (
            (("The photos", photos), 100, False),
            (medium, 60, False),
            (large, 3, False),
            ((f"{medium[0]}, cached", medium[1]), 60, True),
        ):
            settings = {"augment.crop_area": [0.08, 1.0], "data.cache": cached}
            own = alone("loading.ours", str(folder), batches, settings, tuned_allocator=True)
            theirs = alone("peers.timm_loading", str(folder), BATCH, batches)
            compare(title, {"Parfocal": own, "timm": theirs}, options.rounds)
        rates = {}
        for title, (_, folder), keys in (
            ("500 × 375", medium, {}),
            ("With colour jitter", medium, {"augment.color_jitter": 0.4}),
            ("With RandAugment", medium, {"augment.policy": "randaugment"}),
        ):
            own = alone(
                "loading.ours", str(folder), 60, {"augment.crop_area": [0.08, 1.0]} | keys, tuned_allocator=True
            )
            rates[title] = compare(title, {"Parfocal": own}, options.rounds)
    own = alone("loading.ours", str(photos), 12, {"task": "dino", "dino.views.local_crops": 8}, tuned_allocator=True)
    theirs = alone("peers.lightly_loading", str(photos), BATCH, 12)
    compare("DINO's ten crops", {"Parfocal": own, "lightly": theirs}, options.rounds)
    cores = ", ".join(f"{title}: {GPU_RATE / rate:.1f}" for title, rate in rates.items())
    print(f"\nCores that feed a GPU at {GPU_RATE:,} images a second. {cores}.")


if __name__ == "__main__":
    main()
