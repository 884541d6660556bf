"""The time that finding groups and drawing the hold-out takes, beside that of listing and of decoding the images.

    python benchmarks/grouping.py [--samples 10000 100000 1000000]

The images are 64×64 JPEGs in CLASS/PATIENT/ folders of ten. One in ten is a shifted shot of another patient's image.
Where training would not decode them, they are hard links to one file a folder.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from parfocal.config.loader import load_recipe
from parfocal.core.io.cache import CACHE_VARIABLE
from parfocal.core.messages import quiet
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.audit.duplicates import MOST_DECODED
from parfocal.data.decode.decoder import decode
from parfocal.data.readers import open_dataset
from parfocal.data.readers.index_cache import SETTLING_SECONDS
from parfocal.data.splits.assignment import TRAIN, Lineage
from parfocal.data.splits.splitter import divide

PER_PATIENT, CLASSES = 10, 10


def picture(number, shift=0):
    cells = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return (
        Image.fromarray(cells).resize((70, 70), Image.Resampling.BICUBIC).crop((shift, shift, shift + 64, shift + 64))
    )


def write_patient(root, is_linked, patient):
    """Patients are paired by the shot, so a complete search finds half as many groups as folders."""
    (folder := root / str(patient // 2 % CLASSES) / f"P{patient}").mkdir(parents=True)
    picture(patient // 2 * 2 * PER_PATIENT, shift=patient % 2 * 4).save(folder / "0.jpg")
    for place in range(1, PER_PATIENT):
        path = folder / f"{place}.jpg"
        os.link(folder / "0.jpg", path) if is_linked else picture(patient * PER_PATIENT + place).save(path)


def decode_some(images, start):
    for index in range(start, min(start + 100, len(images))):
        with images.open(index) as image:
            decode(image, 3)


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def everywhere(function, items):
    with on_all_cores(function, items) as results:
        return list(results)


def measure(root, samples):
    is_linked = samples > MOST_DECODED
    everywhere(partial(write_patient, root, is_linked), range(samples // PER_PATIENT))
    time.sleep(SETTLING_SECONDS)
    images, listing = timed(partial(open_dataset, root))
    dividing = partial(divide, images, {}, load_recipe(root, ["data.val=0.1"]), Lineage(), "")
    (assignment, first), again = timed(dividing), timed(dividing)[1]
    decoding = (
        None if is_linked else timed(partial(everywhere, partial(decode_some, images), range(0, samples, 100)))[1]
    )
    groups = sum(len(np.unique(part.groups)) for part in assignment.parts.values())
    cells = [f"{samples:,}", f"{first:.1f}", f"{1e6 * first / samples:.0f}", f"{first / listing:.0f}"]
    cells += ["not decoded" if is_linked else f"{first / decoding:.1f}", f"{again:.1f}", f"{groups:,}"]
    print(f"| {' | '.join(cells)} | {1 - assignment.parts[TRAIN].kept.mean():.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    print("| Images | Seconds | µs an image | / listing | / decoding | Seconds, cached | Groups | Held out |")
    print("|---" * 8 + "|")
    for count in parser.parse_args().samples:
        with tempfile.TemporaryDirectory() as scratch, quiet():
            os.environ[CACHE_VARIABLE] = str(Path(scratch, "cache"))
            measure(Path(scratch, "images"), count)
