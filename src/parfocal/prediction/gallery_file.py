"""The `.npz` file of `embed`. It is read and added to in chunks, so its size does not matter."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from parfocal.core.errors import BadInputError, first_line
from parfocal.data.dataset import Column, Values
from parfocal.data.texts import Texts
from parfocal.models.out_of_distribution import unit_rows
from parfocal.prediction.gallery import ROWS_AT_ONCE, Gallery, identity_of

_VERSION = 1


@dataclass(frozen=True)
class GalleryFile:
    path: Path
    paths: Texts
    folders: list[str]
    """Those that were embedded and have a folder for each identity. Absolute."""

    @classmethod
    def open(cls, path: Path, model: str, model_name: str) -> Self:
        """`model` is the fingerprint that it must have."""
        with _reading(path), np.load(path) as arrays:
            if "model" not in arrays:
                raise BadInputError(f"{path} does not say which model made it. Write it again with `parfocal embed`.")
            if int(arrays["version"]) > _VERSION:
                raise BadInputError(f"{path} was written by a newer Parfocal. Upgrade, or embed the images again.")
            if str(arrays["model"]) != model:
                raise BadInputError(
                    f"{path} holds another model's embeddings, or those of other preprocessing. They cannot be "
                    f"compared with those of {model_name}. "
                    "Use that model, or embed the images again."
                )
            folders = arrays["folders"].tolist()
        return cls(path, Texts.of(_texts(path, "paths")), folders)

    def texts(self, name: str) -> Iterator[str]:
        return _texts(self.path, name, len(self.paths))

    def gallery(self) -> Gallery:
        stamp = self.path.stat().st_mtime_ns

        def chunks() -> Iterator[tuple[int, Values]]:
            for start, some in _chunks(self.path, "embeddings", len(self.paths)):
                if self.path.stat().st_mtime_ns != stamp:
                    raise BadInputError(f"{self.path} was replaced while it was searched. Search it again.")
                yield start, unit_rows(some)

        return Gallery(str(self.path), self.paths, Column.of(self.texts("identities")), chunks, is_mirrored=False)


@dataclass(frozen=True)
class Entries:
    """Images on their way into a file."""

    paths: Sequence[str]
    files: Sequence[str]
    """Absolute, to know an image again however it is named."""
    identities: Sequence[str]
    folders: Sequence[str]

    @classmethod
    def of(cls, paths: Sequence[str], places: list[Path], depth: int | None, earlier: GalleryFile | None) -> Self:
        """`places` are what the user named. One folder gives the identities that it would give as a gallery."""
        files, known = [_absolute(path) for path in paths], earlier.folders if earlier else []
        named = [_absolute(place) for place in places if place.is_dir()]
        inside = {file: _outermost(file, [*known, *named]) for file in files}
        if loose := [file for file, folder in inside.items() if folder is None]:
            inside |= dict.fromkeys(loose, os.path.commonpath([Path(file).parent for file in loose]))
        inner = [Path(file).relative_to(str(inside[file])) for file in files]
        folders = {str(inside[file]) for file, path in zip(files, inner, strict=True) if len(path.parts) > 1}
        if known or len(named) > 1:  # beside others, a folder of photos is one identity
            are_one = set(named) - folders
            inner = [
                Path(Path(file).parent.name, path) if inside[file] in are_one else path
                for file, path in zip(files, inner, strict=True)
            ]
        identities = [identity_of(path.as_posix(), depth) for path in inner]
        return cls(paths, files, identities, sorted({*known, *folders}))


def write_embeddings(path: Path, entries: Entries, embeddings: Values, model: str, earlier: GalleryFile | None) -> int:
    """After those of an `earlier` file, of which an image that is embedded again goes. Returns how many it holds."""
    new = set(entries.files)
    kept = np.array([file not in new for file in earlier.texts("files")] if earlier else [], bool)
    before, count = _chunks(earlier.path, "embeddings", len(kept)) if earlier else (), int(kept.sum()) + len(embeddings)
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("paths", "files", "identities"):
            texts = np.array([*compress(earlier.texts(name) if earlier else (), kept), *getattr(entries, name)])
            _write(archive, name, texts, count, [texts])
        rows = chain((some[kept[start : start + len(some)]] for start, some in before), [embeddings])
        _write(archive, "embeddings", embeddings, count, rows)
        for name, value in {"version": _VERSION, "model": model, "folders": np.array(entries.folders, str)}.items():
            with archive.open(f"{name}.npy", "w") as file:
                npy.write_array(file, np.array(value))
    return count


def _absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (a link keeps the name that the user gave it)


def _outermost(file: str, folders: Sequence[str]) -> str | None:
    return min((one for one in folders if file.startswith(one.rstrip(os.sep) + os.sep)), key=len, default=None)


def _texts(path: Path, name: str, count: int | None = None) -> Iterator[str]:
    return chain.from_iterable(some.tolist() for _, some in _chunks(path, name, count))


def _write(
    archive: zipfile.ZipFile, name: str, like: npt.NDArray[Any], count: int, parts: Iterable[npt.NDArray[Any]]
) -> None:
    header = {"descr": npy.dtype_to_descr(like.dtype), "fortran_order": False, "shape": (count, *like.shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        npy.write_array_header_1_0(file, header)
        for part in parts:
            file.write(np.ascontiguousarray(part, like.dtype).reshape(-1).view(np.uint8).data)


def _chunks(path: Path, name: str, count: int | None = None) -> Iterator[tuple[int, npt.NDArray[Any]]]:
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        npy.read_magic(file)
        shape, is_by_columns, dtype = npy.read_array_header_1_0(file)
        if is_by_columns or not shape[0] or count not in (None, shape[0]):
            raise ValueError("it should have one row of each array for each path")
        for start in range(0, shape[0], ROWS_AT_ONCE):
            own = (min(ROWS_AT_ONCE, shape[0] - start), *shape[1:])
            yield start, np.frombuffer(file.read(int(np.prod(own)) * dtype.itemsize), dtype).reshape(own)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInputError(f"{path} is damaged, or no file of `parfocal embed`: {first_line(error)}") from error
