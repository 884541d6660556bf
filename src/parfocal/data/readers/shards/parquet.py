"""Parquet files as Hugging Face writes them: a column of encoded images, and one of labels.

Reading one row takes decoding its whole page, so each file is repacked once as its images, one after another.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from parfocal.core.errors import BadInputError, first_line, some_of
from parfocal.core.extras import needs_extra
from parfocal.core.io.cache import built_once, state_of
from parfocal.data.class_names import class_name
from parfocal.data.decode.decoder import has_image_suffix
from parfocal.data.readers.shards.index import LABEL_NAMES, Entry, Fields, Listing, label_text

SUFFIXES = (".parquet",)

_IMAGE_NAMES = ("image", "img", "jpg", "png")
_ROWS_AT_ONCE = 64


def readable(shard: Path, columns: Fields) -> Path:
    key = (shard.resolve(), *columns)
    return built_once("parquet-3", key, state_of([shard]), lambda folder: _repack(shard, columns, folder)) / "images"


def list_images(shard: Path, columns: Fields) -> Listing:
    with np.load(readable(shard, columns).with_name("listing.npz")) as arrays:
        return Listing.from_arrays(arrays)


def _repack(shard: Path, columns: Fields, folder: Path) -> None:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise BadInputError(needs_extra(f"Reading {shard}", "parquet")) from error
    with _reading(shard):
        table = pyarrow.parquet.ParquetFile(shard, page_checksum_verification=True)
        stated = _class_names(table.schema_arrow)
        image, label = _columns(table.schema_arrow, list(stated), columns)
    entries = []
    with table, (folder / "images").open("wb") as file:
        for name, data, text in _rows(shard, table, image, label):
            is_unlabelled = label in stated and text == "-1"
            entries.append(Entry(name, file.tell(), len(data), "" if is_unlabelled else text))
            file.write(data)
    if entries and not any(entry.length for entry in entries):
        raise BadInputError(f"The column {image!r} of {shard} holds no images.")
    np.savez(folder / "listing.npz", **Listing.of(entries, stated.get(label or "", ())).as_arrays())


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    """Keeps a fault of the shard apart from one of the cache's disk."""
    try:
        yield
    except Exception as error:
        raise BadInputError(f"Cannot read {shard} as Parquet: {first_line(error).rstrip('.')}.") from error


def _rows(shard: Path, table: Any, image: str, label: str | None) -> Iterator[tuple[str, bytes, str]]:
    with _reading(shard):
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=list(filter(None, [image, label])), use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            name = f"{number}:{cell['path']}" if cell.get("path") else str(number)
            data = _linked(shard, cell["path"]) if cell["bytes"] is None and cell.get("path") else cell["bytes"]
            yield name, data or b"", label_text(row.get(label))


def _linked(shard: Path, path: str) -> bytes:
    """An `Image` that was not embedded has only its path: from the shard's folder, or from the data set's above it."""
    places = (folder / path for folder in shard.absolute().parents[:2])
    if not has_image_suffix(path) or (found := next(filter(Path.is_file, places), None)) is None:
        raise ValueError(f"it has only the path of the image {path!r}, which is not there. Embed the images")
    return found.read_bytes()


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each column of a `ClassLabel`, or of a list of them."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        inner = feature[0] if isinstance(feature, list) and feature else feature
        features[column] = inner.get("feature", inner) if isinstance(inner, dict) else inner
    return {
        column: [class_name(str(name)) for name in feature["names"]]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _columns(schema: Any, class_columns: Sequence[str], named: Fields) -> tuple[str, str | None]:
    from pyarrow import types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind):
            return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
        return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))

    encoded = [field.name for field in schema if holds_bytes(field.type)]
    if absent := [name for name in named if name is not None and name not in schema.names]:
        raise ValueError(f"it has no column {absent[0]!r}, only {some_of(schema.names, 20)}")
    if (image := named.image or _chosen(encoded, _IMAGE_NAMES, encoded)) not in encoded:
        raise ValueError(f"it needs one column of encoded images, or one called image, and has {some_of(schema.names)}")
    return str(image), named.label or _chosen(
        [name for name in schema.names if name != image], LABEL_NAMES, class_columns
    )


def _chosen(columns: Sequence[str], usual: Sequence[str], fitting: Sequence[str]) -> str | None:
    """The column with the likeliest name, else the only one that fits."""
    by_name = {column.lower(): column for column in columns}
    return next((by_name[name] for name in usual if name in by_name), fitting[0] if len(fitting) == 1 else None)
