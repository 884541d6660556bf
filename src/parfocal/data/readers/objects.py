"""A torch `Dataset`, or any sequence of images, as a program has it in memory."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torchvision.datasets import DatasetFolder, ImageFolder

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.in_memory import is_outline, keep, kept, name_for
from parfocal.core.progress import Progress
from parfocal.core.seeding import borrowed_globals
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import decode
from parfocal.data.decode.in_memory import image_and_label, picture_of

_SAMPLED = 8
"""Images that show whether a set can be read, and what its transforms do."""
_SEQUENCE = ("__len__", "__getitem__")


@dataclass(frozen=True)
class _Items:
    items: Any
    sample_digest: bytes = b""
    """Of a few images, and all labels."""
    contents: npt.NDArray[np.uint64] | None = None
    """A digest of each image."""

    def name(self, index: int) -> str:
        return f"{type(self.items).__name__}[{index}]"

    def open(self, index: int) -> Image.Image:
        return picture_of(image_and_label(self.items[int(index)])[0])

    def identity(self) -> bytes:
        return self.sample_digest + (b"" if self.contents is None else self.contents.tobytes())


def keep_dataset(items: Any, name: str | None = None) -> str:
    """The name by which a recipe knows it."""
    images = dataset_of(items)
    sample_digest, contents = images.store.identity(), _contents(items)
    images = replace(images, store=_Items(items, sample_digest, contents))
    return keep(images, name or name_for(type(items), sample_digest, contents.tobytes()))


def image_key(images: Dataset, index: int) -> object:
    """Equal for the same image in two sets. Items are named by their place, which every other set has too."""
    if isinstance(store := images.store, _Items) and store.contents is not None:
        return int(store.contents[images.rows[index]])
    return os.path.realpath(images.name(index))


def dataset_of(items: Any, *, with_labels: bool = True) -> Dataset:
    kind = type(items).__name__
    if isinstance(items, torch.utils.data.IterableDataset) or not all(hasattr(items, one) for one in _SEQUENCE):
        raise BadInputError(f"A {kind} cannot be read at random. Give a Dataset with __len__ and __getitem__.")
    if not (count := len(items)):
        raise BadInputError(f"The {kind} is empty.")
    with borrowed_globals(0):  # its own transforms may draw
        try:
            pictures = [_sampled(image_and_label(items[index])[0]) for index in range(0, count, -(-count // _SAMPLED))]
            names = _class_names(items) if with_labels else [""] * count
        except Exception as error:
            raise BadInputError(f"The {kind} cannot be read: {first_line(error)}") from error
    sample_digest = b"".join(pictures) + "\n".join(names).encode()
    return Dataset.from_names(f"the {kind}", _Items(items, hashlib.sha256(sample_digest).digest()), names)


def open_kept(name: str, *, needs_labels: bool) -> Dataset:
    images = kept(name)
    if not isinstance(images, Dataset):
        raise BadInputError(f"{name} is a network, and data is needed here.")
    if needs_labels and not all(images.classes):
        raise BadInputError(f"Some items of {images.origin} have no label. Each should be (image, label).")
    if is_outline(name) and isinstance(images.store, _Items):  # as the run that stored this name knew it
        return replace(images, store=replace(images.store, contents=None))
    return images


def _contents(items: Any) -> npt.NDArray[np.uint64]:
    digests = bytearray()
    with borrowed_globals(0), Progress("reading images", len(items)) as progress:
        for index in range(len(items)):
            try:
                content = _content(items, index)
            except Exception:  # training names it, and passes it over
                content = b""
            digests += hashlib.sha256(content).digest()[:8]
            progress.advance()
    return np.frombuffer(digests, "<u8")


def _content(items: Any, index: int) -> bytes:
    if type(items) is torch.utils.data.Subset:
        return _content(items.dataset, items.indices[index])
    if type(items) in (ImageFolder, DatasetFolder):  # many times faster than decoding
        return Path(items.samples[index][0]).read_bytes()
    return _Items(items).open(index).tobytes()


def _class_names(items: Any) -> list[str]:
    """Of each item. torchvision's `targets` save reading every image."""
    if isinstance(items, torch.utils.data.Subset):
        whole = _class_names(items.dataset)
        return [whole[index] for index in items.indices]
    is_relabelled = getattr(items, "target_transform", None) is not None
    labels = getattr(items, "targets", None)
    if labels is None or len(labels) != len(items) or is_relabelled:
        labels = []
        with Progress("reading labels", len(items)) as progress:
            for index in range(len(items)):
                labels.append(image_and_label(items[index])[1])
                progress.advance()
    feature = getattr(items, "features", None)
    feature = feature.get("label") if isinstance(feature, Mapping) else None
    classes = None if is_relabelled else getattr(items, "classes", getattr(feature, "names", None))
    return [_name_of(label, classes) for label in labels]


def _name_of(label: Any, classes: Sequence[object] | None) -> str:
    if label is None or isinstance(label, str):
        return label or ""
    if np.asarray(label).size != 1:
        raise ValueError("a label should be one number or name; for several labels per image, write a table")
    number, is_quantity = float(np.asarray(label).item()), np.asarray(label).dtype.kind == "f" and classes is None
    if is_quantity and (number < 0 or not number.is_integer()):
        return np.format_float_scientific(np.asarray(label).ravel()[0], trim="-")
    if number < 0 or not number.is_integer():
        raise ValueError(f"the label {number:g} is not the number of a class")
    return str(int(number) if classes is None else classes[int(number)])


def _sampled(image: Any) -> bytes:
    """Stored runs know a set by these bytes, so they are the same whatever the tones."""
    picture = picture_of(image)
    return (decode(picture, 1 if image.mode == "L" else 3) if isinstance(image, Image.Image) else picture).tobytes()
