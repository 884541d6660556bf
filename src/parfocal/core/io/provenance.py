"""Whether Parfocal wrote a file, and whether it has changed since.

A file carries its own checksum, the seal, where its format has room. So it is known under any name and on any machine,
and nothing lies beside it. For the other formats the cache folder keeps a receipt.
"""

import hashlib
import mmap
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from parfocal.core.io.cache import cache_entry
from parfocal.core.io.export_files import CARD_MARK

_DIGITS = 32
_BLANK = "0" * _DIGITS
_LABEL = b"parfocal-seal:"
_SEAL = re.compile(_LABEL + rb"((?:[0-9a-f]{%d})+)" % _DIGITS)
_MOST_COMPANIONS = 4
_ONNX_ENTRY = b"\x32\xce\x01%s"
"""A model's `doc_string`, of a seal's 206 bytes. Protobuf adds what is appended to a message."""
_LONGEST_SEAL = len(_LABEL) + _DIGITS * (2 + _MOST_COMPANIONS)


class FileStatus(Enum):
    ABSENT = auto()
    """Or empty."""
    OURS = auto()
    CHANGED = auto()
    UNPROVEN = auto()
    """It looks like Parfocal's, but has no seal and no receipt: an earlier release wrote it, or another machine."""
    FOREIGN = auto()


@dataclass(frozen=True)
class _Format:
    mark: bytes
    """A pattern that Parfocal's files of this format have always had."""
    trailer: bytes | None = None
    """How a seal is appended."""
    is_zip: bool = False
    is_model: bool = False


_PAGE = _Format(rb'<meta name="generator" content="Parfocal"', b"<!-- %s -->\n")
_RECIPE = _Format(rb"\A# From [^\n]*(\n#[^\n]*)*recipe[\s#]+of", b"# %s\n")
_FORMATS = {
    ".onnx": _Format(rb"(?s)\A\x08.\x12\x08parfocal", _ONNX_ENTRY, is_model=True),
    ".pt2": _Format(rb"/extra/parfocal", is_zip=True, is_model=True),
    ".xml": _Format(rb"<parfocal value=", b"<!-- %s -->\n", is_model=True),
    ".tflite": _Format(rb"(?s)\A.{4}TFL3.*parfocal\.json", is_zip=True, is_model=True),
    ".npz": _Format(rb"(?s)\APK.{28}paths\.npy.*embeddings\.npy", is_zip=True),
    ".csv": _Format(rb'\Apath,(label,score|labels)(,top_\d+,score_\d+)*(,[\w,]+)?\r\n"'),
    ".safetensors": _Format(rb'(?s)\A.{8}\{"__metadata__":\{"parfocal":'),
    ".md": _Format(CARD_MARK.encode()),
    ".html": _PAGE,
    ".htm": _PAGE,
    ".yaml": _RECIPE,
    ".yml": _RECIPE,
}


@dataclass(frozen=True)
class Seal:
    is_intact: bool
    source: str
    """The checksum of the weights that an export was made from."""
    companions: Sequence[str]
    """The checksums of the files that were written with it."""


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def seal(path: Path, source: Path | None = None, companions: Sequence[Path] = ()) -> None:
    """Add the seal to a finished file, if its format has room for one."""
    kind = _FORMATS.get(path.suffix.lower())
    if kind is None or not (kind.trailer or kind.is_zip):
        return
    others = [checksum(source) if source else _BLANK, *map(checksum, companions)] if kind.is_model else []
    text = _LABEL + "".join([_BLANK, *others]).ljust(_DIGITS * (2 + _MOST_COMPANIONS) * kind.is_model, "0").encode()
    if kind.trailer:
        with path.open("ab") as file:
            file.write(kind.trailer % text)
    else:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = text
    with _mapped(path) as data:
        place = data.rfind(text) + len(_LABEL)
    own = checksum(path)
    with path.open("r+b") as file:
        file.seek(place)
        file.write(own.encode())


def seal_size(path: Path) -> int:
    """In bytes, of a model's."""
    return len((_FORMATS[path.suffix.lower()].trailer or b"%s") % b"") + _LONGEST_SEAL


def read_seal(path: Path) -> Seal | None:
    if not path.is_file() or not path.stat().st_size:
        return None
    with _mapped(path) as data, memoryview(data) as view:
        if (start := data.rfind(_LABEL)) < 0 or not (found := _SEAL.match(data[start : start + _LONGEST_SEAL])):
            return None
        place, digest = start + len(_LABEL), hashlib.sha256()
        digest.update(view[:place])
        digest.update(_BLANK.encode())
        digest.update(view[place + _DIGITS :])
    own, *others = re.findall(f".{{{_DIGITS}}}", found[1].decode())
    return Seal(digest.hexdigest().startswith(own), "".join(others[:1]), others[1:])


def weights_behind(model: Path) -> str:
    """The checksum of the weights that an export, or the weights of a model folder, came from. Or its own."""
    is_export = model.suffix.lower() == ".onnx"
    found = read_seal(model if is_export else model.with_suffix(".onnx"))
    if found and is_export:
        return found.source
    own = checksum(model)
    return found.source if found and own in found.companions else own


def keep_receipt(path: Path) -> None:
    """One for the content, which may move, and one for the place, whose content may change."""
    with suppress(OSError):  # without a receipt a later command only takes more care
        for receipt in (_receipt(checksum(path)), _receipt(path.resolve())):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def status_of(path: Path, written_with: Path | None = None) -> FileStatus:
    """`written_with` is the export whose seal vouches for this file."""
    if not os.path.lexists(path):
        return FileStatus.ABSENT
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return FileStatus.FOREIGN
    if not path.stat().st_size:
        return FileStatus.ABSENT
    if own := read_seal(path):
        return FileStatus.OURS if own.is_intact else FileStatus.CHANGED
    content, voucher = checksum(path), written_with and read_seal(written_with)
    if os.access(_receipt(content), os.F_OK) or (voucher and content in voucher.companions):
        return FileStatus.OURS
    is_familiar = has_mark(path if path.suffix.lower() in _FORMATS else written_with or path)
    if os.access(_receipt(path.resolve()), os.F_OK) or (is_familiar and voucher):
        return FileStatus.CHANGED
    return FileStatus.UNPROVEN if is_familiar else FileStatus.FOREIGN


def has_mark(path: Path) -> bool:
    """Whether the file began as one of Parfocal's, whatever has happened to it since."""
    kind = _FORMATS.get(path.suffix.lower())
    if kind is None or not path.is_file() or not os.access(path, os.R_OK) or not path.stat().st_size:
        return False
    with _mapped(path) as data:
        return re.search(kind.mark, data) is not None


def _receipt(key: str | Path) -> Path:
    return cache_entry("receipts", str(key))


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data
