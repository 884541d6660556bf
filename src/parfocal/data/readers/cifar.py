"""CIFAR-10 and CIFAR-100, in the binary and the Python layout. A folder stands for its training split."""

from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.pickles import ArraysOnly
from parfocal.data.dataset import Dataset
from parfocal.data.readers.folders import other_files, subfolders
from parfocal.data.readers.idx import numbered_dataset, read_names

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_TEST_FILES = ("test_batch", "test_batch.bin", "test", "test.bin")


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    named = [folder / name for name in subfolders(folder) if name.startswith("cifar-10")]
    unpacked = [place for place in named if _training_files(place)]
    if len(unpacked) > 1:
        raise BadInputError(f"{folder} holds several CIFAR sets. Name one: {', '.join(map(str, unpacked))}.")
    for place in (folder, *unpacked):
        if _training_files(place):
            return place, next((place / name for name in _TEST_FILES if (place / name).is_file()), None)
    return None


def holds_split(path: Path) -> bool:
    return bool(_training_files(path)) if path.is_dir() else path.name in _TEST_FILES and _is_cifar(path.parent)


def read_split(path: Path) -> Dataset:
    files = _training_files(path) if path.is_dir() else [path]
    read = _read_binary if files[0].suffix == ".bin" else _read_pickled
    planes, labels = (np.concatenate(parts) for parts in zip(*map(read, files), strict=True))
    pixels = np.ascontiguousarray(planes.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1))
    return numbered_dataset(path, pixels, labels.astype(np.int64), _class_names(files[0].parent))


def _is_cifar(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("test_batch", "test_batch.bin", "meta", "train.bin"))


def _training_files(folder: Path) -> list[Path]:
    hundred = [folder / "train", folder / "train.bin"] if _is_cifar(folder) else []
    ten = [folder / name for name in other_files(folder) if name.startswith("data_batch_")]
    return [file for file in (*ten, *hundred) if file.is_file()]


def _read_binary(path: Path) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    label_bytes = 1 if "batch" in path.name else 2  # CIFAR-100 has a coarse label before the fine one
    data = np.fromfile(path, np.uint8)
    if not data.size or data.size % (label_bytes + _IMAGE_BYTES):
        raise BadInputError(f"{path} is damaged: {data.size:,} bytes are no whole number of CIFAR records.")
    records = data.reshape(-1, label_bytes + _IMAGE_BYTES)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _read_pickled(path: Path) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    batch = _unpickle(path)
    planes, labels = np.asarray(batch.get("data", ())), np.asarray(batch.get("fine_labels", batch.get("labels", ())))
    if planes.dtype != np.uint8 or labels.dtype.kind not in "iu" or planes.shape != (labels.size, _IMAGE_BYTES):
        raise BadInputError(f"{path} is not a CIFAR batch: it needs `data` of 3072 bytes a row, and as many labels.")
    return planes, labels


def _class_names(folder: Path) -> list[str] | None:
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if (folder / name).is_file() and key in (meta := _unpickle(folder / name)):
            return [_text(item) for item in meta[key]]
    return read_names(folder / "batches.meta.txt") or read_names(folder / "fine_label_names.txt")


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return {_text(key): value for key, value in ArraysOnly(file, encoding="bytes").load().items()}
    except Exception as error:
        raise BadInputError(f"{path} is not a CIFAR file: {first_line(error)}.") from error


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
