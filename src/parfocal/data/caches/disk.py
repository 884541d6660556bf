"""`data.cache`: each image decoded once, at the size that is needed, into a file that all processes map."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from parfocal.config.recipe import Recipe
from parfocal.core.io.cache import built_once
from parfocal.core.messages import log
from parfocal.core.progress import Progress
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.decoder import decode
from parfocal.data.decode.pixels import Decoded, Pixels, as_pixels
from parfocal.data.splits.sets import Splits
from parfocal.data.stores import OnDisk, Store, contents_state
from parfocal.data.transforms.crops import CenterCrop
from parfocal.data.transforms.preprocessing import Preprocessing

CACHE_VERSION = 1
"""Raise it whenever the same images would be stored differently."""
_FILE = "images.bin"
"""The pixels, then for each row its (start, height, width) as int64. A height of 0 leaves it to the store."""
_IMAGES_PER_JOB = 32


def with_caches(splits: Splits, recipe: Recipe, preprocessing: Preprocessing) -> Splits:
    """Validation images are kept as evaluation would resize them, so their scores do not change."""
    if not (asked := recipe.data.cache):
        return splits
    sides = preprocessing.for_training(recipe.augment).resize_to if asked is True else (asked, asked)
    for_training = preprocessing.model_copy(update={"resize": "shortest", "resize_to": sides})
    caches = []

    def cached(images: Dataset, role: str, sizing: Preprocessing, scaled_decode: bool) -> Dataset:
        if not isinstance(images.store, OnDisk):
            return images
        key = (str(Path(images.origin).resolve()), role, hashlib.sha256(images.rows.tobytes()).hexdigest())
        caches.append(store := Cached(images.store, np.unique(images.rows), key, sizing, scaled_decode))
        return replace(images, store=store)

    train = cached(splits.train, "training", for_training, recipe.data.scaled_decode)
    val = {name: cached(images, "validation", preprocessing, False) for name, images in splits.val.items()}
    return replace(splits, train=train, val=val, fill_caches=[one.fill for one in caches])


@dataclass
class Cached:
    """Some rows of a store. Until `fill` is called, it reads them as the store does."""

    store: Store
    rows: Indices
    key: object
    sizing: Preprocessing
    scaled_decode: bool
    _path: Path | None = None
    _mapped: tuple[Pixels, npt.NDArray[np.int64]] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}  # a spawned worker maps the file itself, and gets no copy

    def name(self, index: int) -> str:
        return self.store.name(index)

    def identity(self) -> bytes:
        return self.store.identity()

    def open(self, index: int) -> Image.Image:
        if self._path is not None:
            pixels, places = self._map(self._path)
            start, height, width = places[self.rows.searchsorted(index)].tolist()
            if height:
                return Decoded(pixels[start : start + height * width * self.sizing.channels].reshape(height, width, -1))
        return self.store.open(index)

    def fill(self) -> None:
        keys = {"resize", "resize_to", "interpolation", "channels", "white_level", "background"}
        sizing = self.sizing.model_dump(include=keys, exclude_defaults=True)
        state = contents_state(self.store) + hashlib.sha256(self.rows.tobytes()).hexdigest()
        kind = f"images-{CACHE_VERSION}"
        self._path = built_once(kind, (self.key, sizing, self.scaled_decode), state, self._write) / _FILE
        self._map(self._path)

    def _map(self, path: Path) -> tuple[Pixels, npt.NDArray[np.int64]]:
        if self._mapped is None:
            whole, table = np.asarray(np.memmap(path, np.uint8, "r")), len(self.rows) * 3 * 8
            self._mapped = whole[:-table], whole[-table:].view("<i8").reshape(-1, 3)
        return self._mapped

    def _write(self, folder: Path) -> None:
        jobs = [self.rows[start : start + _IMAGES_PER_JOB] for start in range(0, len(self.rows), _IMAGES_PER_JOB)]
        places, done = np.zeros((len(self.rows), 3), "<i8"), 0
        with (
            on_all_cores(self._decoded_all, jobs) as results,
            Progress("caching", len(self.rows)) as progress,
            (folder / _FILE).open("wb") as file,
        ):
            for pictures in results:
                for pixels in pictures:
                    if pixels is not None:
                        places[done] = file.tell(), *pixels.shape[:2]
                        file.write(pixels.tobytes())
                    done += 1
                progress.advance(len(pictures))
            file.write(bytes(-file.tell() % 8) + places.tobytes())
            log.info(f"Cached {done:,} images as {file.tell() / 1e6:,.0f} MB in {folder.parent}.")

    def _decoded_all(self, rows: Indices) -> list[Pixels | None]:
        return [self._decoded(row) for row in rows]

    def _decoded(self, row: int) -> Pixels | None:
        sizing = self.sizing
        try:
            with self.store.open(row) as image:
                shrink = CenterCrop(sizing, self.scaled_decode).shrink(image)
                picture = decode(image, sizing.channels, shrink, sizing.tones)
                size = sizing.resized_size(*picture.size)
                if size[0] * size[1] < picture.width * picture.height:
                    picture = picture.resize(size, sizing.filter)
                return as_pixels(picture)
        except MemoryError:
            raise
        except Exception:  # whoever asks for it meets the same fault, and reports it
            return None
