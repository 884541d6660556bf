"""MXNet's RecordIO, in which insightface ships its training sets: a `.rec` file, and the `.idx` beside it."""

import io
import os
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from parfocal.core.errors import BadInputError
from parfocal.core.io.files import read_text
from parfocal.data.class_names import label_outside
from parfocal.data.dataset import Dataset, Indices, Numbers
from parfocal.data.decode.decoder import open_image
from parfocal.data.readers.folders import named_in_groups
from parfocal.data.readers.index_cache import Watch, cached_index
from parfocal.data.stores import check_record_length
from parfocal.data.texts import NamedArrays

_MAGIC = struct.pack("<I", 0xCED7230A)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_HEADER = struct.Struct("<IfQQ")
_EXACT_IN_FLOAT32 = 2**24
_LABELS_READ = 64


class _DamagedRecordError(OSError):
    """While training, this is one more image that cannot be read."""


@dataclass(frozen=True)
class _Records:
    path: Path
    offsets: Indices

    def name(self, index: int) -> str:
        return f"{self.path}@{self.offsets[index]}"

    def open(self, index: int) -> Image.Image:
        with self.path.open("rb", buffering=0) as file:
            return open_image(io.BytesIO(_parsed(_payload(file, int(self.offsets[index])))[1]))

    def identity(self) -> bytes:
        return self.offsets.astype("<i8").tobytes()

    def files(self) -> Iterable[Path]:
        return [self.path]


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    train, val = folder / "train.rec", folder / "val.rec"
    return (train, val if val.is_file() else None) if train.is_file() else None


def read_records(path: Path, class_count: int | None = None) -> Dataset:
    """Every record's frame and label are checked here. Its image is read when it is needed."""
    index = cached_index(("recordio", path.parent.resolve(), path.name), lambda watch: _index(path, watch))
    offsets, labels, class_count = index["offsets"], index["labels"], class_count or _stated_class_count(path)
    if not len(labels):
        raise BadInputError(f"{path} holds no images.")
    if not class_count and np.isfinite(labels).all() and ((labels % 1 != 0) | (labels < -1)).any():  # for regression
        values, places = np.unique(labels.astype(np.float32), return_inverse=True)
        names = [np.format_float_positional(value, trim="-") for value in values]
        return named_in_groups(str(path), _Records(path, offsets), names, places)
    limit = class_count or _EXACT_IN_FLOAT32
    if (wrong := np.flatnonzero(~((labels >= 0) & (labels < limit) & (labels == np.floor(labels))))).size:
        raise label_outside(f"{path}, at offset {offsets[wrong[0]]}", f"{labels[wrong[0]]:.9g}", limit)
    classes = Numbers(class_count or int(labels.max()) + 1)
    return Dataset(str(path), _Records(path, offsets), np.arange(len(labels)), labels.astype(np.int64), classes)


def _index(path: Path, watch: Watch) -> tuple[int, NamedArrays]:
    watch(path)
    watch(path.with_suffix(".idx"))
    keys, offsets = _read_index(path)
    try:
        with path.open("rb", buffering=0) as file:
            first, is_bare = _label(file, int(offsets[0])) if len(keys) else ((), False)
            # insightface's header has no image. Its labels are where the images end, and where all the records do.
            if is_header := 0 in keys[:1] and (is_bare or (first[1:] == (len(keys),) and first[0] > 1)):
                offsets = offsets[(keys > 0) & (keys < first[0])]
            labels = np.empty(len(offsets))
            for place, offset in enumerate(offsets.data):
                own, _ = _label(file, offset)
                if not is_header and first[1:] and own[1:] != first[1:]:
                    raise BadInputError(
                        f"{path}, at offset {offset}: the images have several labels, and Parfocal reads one from "
                        "RecordIO. Pack them with one, or name a table of the images and their labels."
                    )
                labels[place] = own[0]
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror or error}.") from error
    return len(labels), {"offsets": offsets, "labels": labels}


def _read_index(records: Path) -> tuple[Indices, Indices]:
    """The keys in order, and their offsets. Of a key that is given twice, the last counts."""
    if not (path := records.with_suffix(".idx")).is_file():
        raise BadInputError(f"{records} has no index: {path.name} should lie beside it.")
    numbers = array("q")
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if fields := line.split():
            if len(fields) != 2 or not all(field.isdecimal() and len(field) < 19 for field in fields):
                raise BadInputError(f"{path}:{number}: expected `key<TAB>offset`: {line[:100]!r}.")
            numbers.extend(map(int, fields))
    keys, offsets = np.array(numbers, np.int64).reshape(-1, 2)[::-1].T
    keys, places = np.unique(keys, return_index=True)
    return keys, offsets[places]


def _stated_class_count(records: Path) -> int | None:
    """insightface writes `classes,height,width` of the training set into a file called `property`."""
    path = records.with_name("property")
    first = read_text(path).partition(",")[0].strip() if path.is_file() and records.stem == "train" else ""
    if first.isdecimal() and float(first) > _EXACT_IN_FLOAT32:
        raise BadInputError(f"{path} states more classes than the {_EXACT_IN_FLOAT32:,} that RecordIO can tell apart.")
    return int(float(first)) if first.isdecimal() else None


def _label(file: BinaryIO, offset: int) -> tuple[tuple[float, ...], bool]:
    """The first of a record's labels, and whether it is a list of them without an image."""
    try:
        payload = _payload(file, offset, most=_HEADER.size + 4 * _LABELS_READ + 1)
        labels, image = _parsed(payload)
    except struct.error as error:
        raise _DamagedRecordError(f"the record at offset {offset} is too short to hold a label") from error
    return labels, not image and _HEADER.size < len(payload) <= _HEADER.size + 4 * _LABELS_READ


def _parsed(payload: bytes) -> tuple[tuple[float, ...], bytes]:
    """A record's labels and its image. The header counts the labels that follow it, or holds the only one."""
    count, label, _, _ = _HEADER.unpack_from(payload)
    labels = struct.unpack_from(f"<{min(count, _LABELS_READ)}f", payload, _HEADER.size) if count else (label,)
    return labels, payload[_HEADER.size + 4 * count :]


def _payload(file: BinaryIO, offset: int, most: int | None = None) -> bytes:
    """The writer cuts a record wherever the magic number occurs in it. `most` bytes of each part are read, or all."""
    parts: list[bytes] = []
    size, place, total = os.fstat(file.fileno()).st_size, offset, 0
    while True:
        file.seek(min(place, size))
        frame = file.read(8)
        kind, length = divmod(int.from_bytes(frame[4:], "little"), 2**29)
        if len(frame) == 8 and (frame[:4] != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST))):
            raise _DamagedRecordError(f"no record starts at offset {place}; is the .idx that of another file?")
        if place + 8 + length > size:
            raise _DamagedRecordError(f"the record at offset {offset} is truncated; copy or download the file again")
        if most is None:
            check_record_length(total := total + length)
        parts.append(file.read(min(length, most or length)))
        if kind in (_WHOLE, _LAST):
            return _MAGIC.join(parts)
        place += 8 + -(-length // 4) * 4
