"""The `.npz` file of `embed`. It is read and added to in chunks, so its size does not matter."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from parfocal.core.errors import BadInputError, first_line
from parfocal.data.dataset import Column, Values
from parfocal.data.texts import Texts
from parfocal.models.familiar import unit_rows
from parfocal.prediction.gallery import ROWS_AT_ONCE, Gallery, identity_of

_VERSION = 1


@dataclass(frozen=True)
class GalleryFile:
    path: Path
    paths: Texts
    folders: list[str]
    """Those that were embedded. The folders inside them are the identities."""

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
                    f"{path} holds another model's embeddings, which cannot be compared with those of {model_name}. "
                    "Use that model, or embed the images again."
                )
            folders = arrays["folders"].tolist()
        return cls(path, Texts.of(chain.from_iterable(some.tolist() for _, some in _chunks(path, "paths"))), folders)

    def gallery(self, depth: int | None) -> Gallery:
        stamp = self.path.stat().st_mtime_ns

        def chunks() -> Iterator[tuple[int, Values]]:
            for start, some in _chunks(self.path, "embeddings", len(self.paths)):
                if self.path.stat().st_mtime_ns != stamp:
                    raise BadInputError(f"{self.path} was replaced while it was searched. Search it again.")
                yield start, unit_rows(some)

        prefixes = sorted((os.path.join(folder, "") for folder in self.folders), key=len)  # noqa: PTH118
        names = Column.of(identity_of(_inside(path, prefixes), depth) for path in self.paths)
        return Gallery(str(self.path), self.paths, names, chunks, is_mirrored=False)


def write_embeddings(
    path: Path, paths: Sequence[str], embeddings: Values, model: str, earlier: GalleryFile | None, places: list[Path]
) -> int:
    """After those of an `earlier` file, of which an image that is embedded again goes. Returns how many it holds."""
    known = earlier.folders if earlier else []
    folders = list(dict.fromkeys([*known, _common_folder(places, paths)]))
    new, old_paths = set(paths), list(earlier.paths) if earlier else []
    kept = np.array([name not in new for name in old_paths], bool)
    names = np.array([*(name for name in old_paths if name not in new), *paths])
    before = _chunks(earlier.path, "embeddings", len(kept)) if earlier else ()
    with zipfile.ZipFile(path, "w") as archive:
        _write(archive, "paths", names, len(names), [names])
        rows = chain((some[kept[start : start + len(some)]] for start, some in before), [embeddings])
        _write(archive, "embeddings", embeddings, len(names), rows)
        for name, value in {"version": _VERSION, "model": model, "folders": folders}.items():
            with archive.open(f"{name}.npy", "w") as file:
                npy.write_array(file, np.array(value))
    return len(names)


def _common_folder(places: list[Path], paths: Sequence[str]) -> str:
    named = [str(place) for place in places] if all(map(Path.is_dir, places)) and places else None
    folders = named or {os.path.dirname(path) for path in paths}  # noqa: PTH120
    return os.path.commonpath(list(folders)) if len(set(map(os.path.isabs, folders))) == 1 else ""


def _inside(path: str, prefixes: list[str]) -> str:
    """Under the outermost folder that holds it, so that a folder which is added inside another is one identity."""
    prefix = next((one for one in prefixes if path.startswith(one) and (one or not os.path.isabs(path))), "")  # noqa: PTH117
    return path.removeprefix(prefix).replace(os.sep, "/")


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
            raise ValueError("it should have one row of embeddings for each path")
        for start in range(0, shape[0], ROWS_AT_ONCE):
            own = (min(ROWS_AT_ONCE, shape[0] - start), *shape[1:])
            yield start, np.frombuffer(file.read(int(np.prod(own)) * dtype.itemsize), dtype).reshape(own)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInputError(f"{path} is damaged, or no file of `parfocal embed`: {first_line(error)}") from error
