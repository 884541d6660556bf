"""Time and memory of the sample index, from 500,000 to 5 million images in class folders. It needs Linux.

    python benchmarks/index.py [--samples 500000 5000000] [--folder DIR] [--decode-every 50]

The images are hard links, so they take few inodes and about 50 bytes each. They are deleted at the end, unless
--folder names a place to keep them in. Each figure is taken in a process of its own.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from PIL import Image

from parfocal.config.loader import load_recipe
from parfocal.core.io.cache import CACHE_VARIABLE
from parfocal.data.batches import Order, TrainingBatches
from parfocal.data.loader import Loader
from parfocal.data.readers import find_splits, open_dataset
from parfocal.data.readers.index_cache import SETTLING_SECONDS
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.training.setup.defaults import resolve_inputs

PER_CLASS = 1000
BATCH = 250
WORKERS = 2
MEMORY_READINGS = 50


def write_images(root, samples):
    for number in range(samples // PER_CLASS):
        if not (folder := root / f"n{number:08d}").exists():
            folder.mkdir(parents=True)
            first, *others = (f"{folder}/{folder.name}_{place:05d}.jpg" for place in range(PER_CLASS))
            Image.new("RGB", (8, 8), (number % 256, 0, 0)).save(first)
            for path in others:
                os.link(first, path)
    time.sleep(SETTLING_SECONDS)


def memory(field, file="status", process="self"):
    return 1024 * int(re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{process}/{file}").read_text(), re.MULTILINE)[1])


def opened(root):
    return open_dataset(find_splits(root)[0])


def measure_opening(root):
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = memory("VmRSS"), time.perf_counter()
    images = opened(root)
    seconds = time.perf_counter() - started
    held, peak = memory("VmRSS") - before, memory("VmHWM") - before
    return {
        "samples": len(images),
        "seconds": seconds,
        "held": held,
        "peak": peak,
        "text": len(images.store.identity()),
    }


class Epoch:
    """Looks up the path and label of every sample, which is what would copy an index of objects into each worker."""

    def __init__(self, images, decode_every):
        recipe, _ = resolve_inputs(load_recipe("synthetic", {"data.size": 8}), trust_code=False)
        transform = Preprocessing.from_recipe(recipe.data)
        self.batches = TrainingBatches(images, transform, Order(len(images), seed=0), BATCH, range(BATCH))
        self.decode_every = decode_every

    def __getitem__(self, step):
        if step % self.decode_every == 0:
            return len(self.batches[step].labels)
        images, order = self.batches.images, self.batches.order
        indices = map(order.index_at, range(step * BATCH, (step + 1) * BATCH))
        return len([(images.name(index), images.label(index)) for index in indices])


def measure_epoch(root, decode_every):
    """Proportional set sizes, which count a shared page once and a copied page in each process."""
    images, readings, seen = opened(root), [], 0
    steps = len(images) // BATCH
    for step, count in enumerate(Loader(WORKERS).load(Epoch(images, decode_every), range(steps)), start=1):
        seen += count
        if step % (steps // MEMORY_READINGS) == 0:
            workers = multiprocessing.active_children()
            readings.append(sum(memory("Pss", "smaps_rollup", worker.pid) for worker in workers))
    assert seen == len(images)
    return readings


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(root, samples, decode_every):
    write_images(root, samples)
    first, again = apart(measure_opening, root), apart(measure_opening, root)
    print(f"{samples:,} samples, with paths of {first['text'] / samples:.0f} bytes")
    for title, one in (("listed", first), ("reopened", again)):
        print(
            f"  {title} in {one['seconds']:.2f} s, peak {one['peak'] / 1e6:,.0f} MB; "
            f"holds {(one['held'] - one['text']) / samples:.0f} bytes a sample beyond the paths",
            flush=True,
        )
    if decode_every:
        readings = apart(measure_epoch, root, decode_every)
        print(
            f"  {WORKERS} workers hold {readings[0] / 1e6:,.0f} MB early in an epoch, "
            f"and at most {max(readings) / 1e6:,.0f} MB ({max(readings) / readings[0] - 1:+.1%})"
        )
    added = max(root.iterdir()) / "added.jpg"
    Image.new("RGB", (8, 8)).save(added)
    try:
        print(f"  after one is added: {len(opened(root)):,} samples", flush=True)
    finally:
        added.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--folder", help="keep the images here, for another run")
    parser.add_argument("--decode-every", type=int, default=50, help="decode one batch in so many; 0 for no epoch")
    options = parser.parse_args()
    with (
        nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as cache,
    ):
        os.environ[CACHE_VARIABLE] = cache
        for samples in options.samples:
            report(Path(folder, str(samples)), samples, options.decode_every)


if __name__ == "__main__":
    main()
