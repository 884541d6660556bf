"""WebDataset's tar files, in which the files of one sample share a name: `0001.jpg` and `0001.cls`.

Entries are read where they lie. None is ever extracted, so no name or link in an archive decides what is written.
"""

import bz2
import gzip
import io
import json
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.cache import built_once, state_of
from parfocal.data.decode.decoder import has_image_suffix
from parfocal.data.readers.folders import is_litter
from parfocal.data.readers.shards.index import LABEL_NAMES, Entry, Fields, Listing, label_text

_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
LONGEST_LABEL = 16 << 20
"""Bytes of a label file, or of an entry's header."""

_CHUNK = 1 << 20

_Span = tuple[int, int]


class _Bounded(io.BufferedReader):
    """`tarfile` reads a header whole, at whatever length it states."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= LONGEST_LABEL:
            raise ValueError(f"a header or label of {size:,} bytes is above the limit of {LONGEST_LABEL >> 20} MB")
        return super().read(size)


def readable(shard: Path) -> Path:
    """The shard, or for a compressed one, which can only be read from its start, a plain copy in the cache."""
    if shard.suffix.lower() not in _OPENERS:
        return shard

    def fill(folder: Path) -> None:
        with (folder / "shard.tar").open("wb") as file:
            file.writelines(_decompressed(shard))

    return built_once("tar-1", shard.resolve(), state_of([shard]), fill) / "shard.tar"


def list_images(shard: Path, columns: Fields) -> Listing:
    try:
        with _Bounded(io.FileIO(readable(shard))) as file:
            return Listing.of(list(_samples(file, _spans(file), columns)))
    except (OSError, ValueError, OverflowError, IndexError, RecursionError, tarfile.TarError) as error:
        raise BadInputError(f"Cannot read {shard} as a tar shard: {first_line(error)}.") from error


def _decompressed(shard: Path) -> Iterator[bytes]:
    try:
        with _OPENERS[shard.suffix.lower()](shard) as file:
            while chunk := file.read(_CHUNK):
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadInputError(f"Cannot decompress {shard}: {first_line(error)}. Copy or download it again.") from error


def _spans(file: _Bounded) -> dict[str, _Span]:
    """Where each file lies. What has no bytes of its own in the archive is empty, and so an unreadable image."""
    spans, links = dict[str, _Span](), dict[str, str]()
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if member.size < 0 or archive.offset < member.offset_data:
                raise ValueError(f"the header at offset {member.offset} is damaged")
            name = posixpath.normpath(member.name)
            if member.isdir() or any(is_litter(part) for part in name.split("/") if part != ".."):
                continue
            spans[name] = (member.offset_data, member.size) if member.isreg() and not member.issparse() else (0, 0)
            if member.islnk() or member.issym():
                start = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(start, member.linkname))
        _check_end(file, archive.offset)
    return spans | {name: spans.get(target, (0, 0)) for name, target in links.items()}


def _check_end(file: _Bounded, offset: int) -> None:
    """`tarfile` takes a damaged header, or a cut between two entries, for the end."""
    file.seek(offset)
    while chunk := file.read(_CHUNK):
        if chunk.strip(b"\0"):
            raise ValueError(f"it is damaged at offset {offset}, or several archives were joined there")
    if file.tell() < offset + tarfile.BLOCKSIZE:
        raise ValueError(f"it is cut off at offset {offset}; copy or download it again")


def _samples(file: _Bounded, spans: dict[str, _Span], columns: Fields) -> Iterator[Entry]:
    wanted = (name for name in spans if columns.image is None or name.endswith(f".{columns.image}"))
    images = {name: name.rpartition(".")[0] for name in wanted if has_image_suffix(name)}
    keys = (columns.label,) if columns.label else LABEL_NAMES
    endings = (*keys, f"{keys[0]}.txt" if columns.label else "cls.txt", "json")
    stems, taken = set(images.values()), dict[str, str]()
    for name, stem in images.items():
        folder, slash, base = name.rpartition("/")
        key = folder + slash + base.partition(".")[0]
        fields = (f"{start}.{ending}" for start in dict.fromkeys([stem, key]) for ending in endings)
        if (field := next((field for field in fields if field in spans), None)) is None:
            yield Entry(name, *spans[name], "")
            continue
        if key != stem and key in stems and not field.startswith(f"{stem}."):
            continue  # such as 0001.mask.png beside 0001.jpg
        if taken.setdefault(field, name) != name:
            raise ValueError(f"{taken[field]} and {name} are one sample, which should have one image")
        yield Entry(name, *spans[name], _label(file, field, spans[field], keys))


def _label(file: _Bounded, field: str, span: _Span, keys: Sequence[str]) -> str:
    file.seek(span[0])
    try:
        value = file.read(span[1]).decode("utf-8-sig")
        if not field.endswith(".json"):
            return label_text(value)
        if not isinstance(parsed := json.loads(value), dict):
            return label_text(parsed) if isinstance(parsed, str | int) else ""
        return label_text(next((parsed[key] for key in keys if key in parsed), None))
    except ValueError as error:
        raise ValueError(f"{field}: {first_line(error)}") from error
