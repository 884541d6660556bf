"""WebDataset's tar files, in which the files of one sample share a name: `0001.jpg` and `0001.cls`.

Entries are read where they lie. None is ever extracted, so no name or link in an archive decides what is written.
"""

import bz2
import gzip
import io
import json
import lzma
import posixpath
import re
import tarfile
import zlib
from collections import Counter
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
_METADATA = re.compile(r"__[^/]*__($|/)")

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
            last, *earlier = _spans(file)
            # A key may come again, for another sample. An image or a label that comes again alone is a correction.
            repeated = [entry for spans in earlier for entry in _samples(file, spans, columns) if entry.label]
            return Listing.of([*_samples(file, last, columns), *repeated])
    except (OSError, ValueError, OverflowError, IndexError, RecursionError, tarfile.TarError) as error:
        raise BadInputError(f"Cannot read {shard} as a tar shard: {first_line(error)}.") from error


def _decompressed(shard: Path) -> Iterator[bytes]:
    try:
        with _OPENERS[shard.suffix.lower()](shard) as file:
            while chunk := file.read(_CHUNK):
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadInputError(f"Cannot decompress {shard}: {first_line(error)}. Copy or download it again.") from error


def _spans(file: _Bounded) -> list[dict[str, _Span]]:
    """Where the last file of each name lies, then the one before it, and so on.

    What has no bytes of its own in the archive is empty, and so an unreadable image.
    """
    spans, links, earlier = dict[str, _Span](), dict[str, str](), dict[str, list[_Span]]()
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if member.size < 0 or archive.offset < member.offset_data:
                raise ValueError(f"the header at offset {member.offset} is damaged")
            name = posixpath.normpath(member.name)
            is_hidden = any(is_litter(part) for part in name.split("/") if part != "..")
            if member.isdir() or is_hidden or _METADATA.match(name):
                continue
            if name in spans:
                earlier.setdefault(name, []).append(spans[name])
            spans[name] = (member.offset_data, member.size) if member.isreg() and not member.issparse() else (0, 0)
            if member.islnk() or member.issym():
                start = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(start, member.linkname))
        _check_end(file, archive.offset)
    layers = [spans | {name: spans.get(target, (0, 0)) for name, target in links.items()}]
    for name, own in earlier.items():
        layers += [{} for _ in range(len(own) + 1 - len(layers))]
        for layer, span in zip(layers[1:], reversed(own), strict=False):
            layer[name] = span
    return layers


def _check_end(file: _Bounded, offset: int) -> None:
    """`tarfile` takes a damaged header, or a cut between two entries, for the end."""
    file.seek(offset)
    while chunk := file.read(_CHUNK):
        if chunk.strip(b"\0"):
            raise ValueError(f"it is damaged at offset {offset}, or several archives were joined there")
    if file.tell() < offset + tarfile.BLOCKSIZE:
        raise ValueError(f"it is cut off at offset {offset}; copy or download it again")


def _samples(file: _Bounded, spans: dict[str, _Span], columns: Fields) -> Iterator[Entry]:
    wanted = (name for name in spans if columns.image is None or name.lower().endswith(f".{columns.image.lower()}"))
    images = {name: name.rpartition(".")[0] for name in wanted if has_image_suffix(name)}
    keys = (columns.label,) if columns.label else LABEL_NAMES
    texts = (f"{columns.label}.txt", f"{columns.label}.cls") if columns.label else ("cls.txt", "label.txt")
    endings = [ending.lower() for ending in (*keys, *texts, "json", "jsn")]
    fields, numbers = dict[tuple[str, str], str](), dict[str, list[str]]()
    for name in (name for name in spans if name not in images):
        plain = name[:-3] if name.lower().endswith(".gz") else name
        for dot in re.finditer(r"\.(?=[^/]*$)", plain):  # an extension may have several parts, in any case
            fields[plain[: dot.start()], plain[dot.end() :].lower()] = name
        if not columns.label and plain.lower().endswith((".cls", ".cls2")):  # such as output.cls beside input.png
            numbers.setdefault(_key(name), []).append(name)
    stems, taken = set(images.values()), dict[str, str]()
    shared = Counter(map(_key, stems))
    for name, stem in images.items():
        key = _key(name)
        own = [fields[start, end] for start in dict.fromkeys([stem, key]) for end in endings if (start, end) in fields]
        if shared[key] == 1 and len(numbers.get(key, ())) == 1:
            own += numbers[key]
        if not own:
            yield Entry(name, *spans[name], "")
            continue
        if key != stem and key in stems and not own[0].startswith(f"{stem}."):
            continue  # such as 0001.mask.png beside 0001.jpg
        if taken.setdefault(own[0], name) != name:
            raise ValueError(f"{taken[own[0]]} and {name} are one sample, which should have one image")
        labels = (_label(file, field, spans[field], keys) for field in own)
        yield Entry(name, *spans[name], next((label for label in labels if label is not None), ""))


def _key(name: str) -> str:
    """What the files of a sample share: all before the first dot of the file's own name."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _label(file: _Bounded, field: str, span: _Span, keys: Sequence[str]) -> str | None:
    """None for JSON that does not speak of one."""
    file.seek(span[0])
    try:
        data, kind = file.read(span[1]), field.lower()
        if kind.endswith(".gz"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LONGEST_LABEL)
        if not kind.removesuffix(".gz").endswith((".json", ".jsn")):
            return label_text(data)
        if not isinstance(parsed := json.loads(data), dict):
            return label_text(parsed) if isinstance(parsed, str | int | float) else None
        return next((label_text(parsed[key]) for key in keys if key in parsed), None)
    except (ValueError, EOFError, zlib.error) as error:
        raise ValueError(f"{field}: {first_line(error)}") from error
