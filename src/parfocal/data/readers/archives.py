"""A downloaded archive is unpacked once, into the cache. A path leads through it as through a folder."""

import shutil
import tarfile
import zipfile
import zlib
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.cache import ELSEWHERE, built_once, cache_entry, stamp
from parfocal.core.messages import log
from parfocal.data.readers.folders import is_litter
from parfocal.data.readers.shards import tars
from parfocal.data.readers.split_names import role_of_path

_UNREAD = (".7z", ".rar", ".zst")
_FOLDER = "unpacked"


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *tars.SUFFIXES, *_UNREAD)) and path.is_file()


def on_disk(path: Path) -> Path:
    """Where `photos.zip/train` really lies. Any other path stays as it is, and so does a tar file by itself."""
    if path.suffix.lower() in (".zip", *_UNREAD) and is_archive(path):
        return unpacked(path)
    archive = None if path.exists() else next(filter(is_archive, path.parents), None)
    return path if archive is None else unpacked(archive) / path.relative_to(archive)


def is_download(path: Path) -> bool:
    """Whether it must be unpacked. A tar file of samples or of class folders is read in place, as a shard."""
    if not is_archive(path) or not path.name.lower().endswith(tars.SUFFIXES):
        return is_archive(path)
    if (cache_entry(_FOLDER, str(path.resolve()))).is_dir():
        return True
    roles, last = set[str | None](), ""
    with suppress(*_DAMAGE), tarfile.open(path) as archive:
        for name in (PurePosixPath(member.name) for member in archive if member.isfile()):
            if (key := str(name.with_name(name.name.partition(".")[0] or "_"))) == last:
                return False  # the files of one sample
            roles |= {role_of_path(str(name.parent))} - {None}
            if len(roles) > 1 or (
                name.suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl") and not is_litter(name.name)
            ):
                return True
            last = key
    return False


_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError, NotImplementedError, OSError)


def unpacked(archive: Path) -> Path:
    if archive.suffix.lower() in _UNREAD:
        raise BadInputError(
            f"{archive} is a kind of archive that Parfocal does not read. Unpack it, and name the folder."
        )

    def fill(folder: Path) -> None:
        log.info(f"Unpacking {archive} into the cache, in {folder.parent}.")
        _extract(archive, inside := folder / _FOLDER)
        for nested in chain(inside.glob("*.zip"), inside.glob("*/*.zip")):  # as competitions pack their splits
            if not is_litter(nested.name):
                _extract(nested, nested.with_suffix(""))
                nested.unlink()

    state = str(stamp(archive)[:2])
    return built_once(_FOLDER, str(archive.resolve()), state, fill) / _FOLDER


def _extract(archive: Path, folder: Path) -> None:
    """Both libraries keep every entry inside the folder."""
    try:
        folder.mkdir(exist_ok=True)
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as packed:
                _check_room(archive, sum(entry.file_size for entry in packed.infolist()), folder)
                packed.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                _check_room(archive, sum(entry.size for entry in tar), folder)
                tar.extractall(folder, filter="data")
    except _DAMAGE as error:
        raise BadInputError(
            f"{archive} cannot be unpacked: {first_line(error)}. Download it again, or unpack it yourself."
        ) from error


def _check_room(archive: Path, size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise BadInputError(
            f"{archive} unpacks to {size / 1e9:,.1f} GB, and the cache has room for {free / 1e9:,.1f} GB. {ELSEWHERE}"
        )
