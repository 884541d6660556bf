"""Reading text as people save it, and writing files that are either whole or absent."""

import codecs
import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import webencodings

from parfocal.core.errors import BadInputError, RunFailedError, first_line

PathLike = str | os.PathLike[str]


class WriteError(RunFailedError):
    """The disk is full, read-only or failing."""

    @classmethod
    def of(cls, what: object, cause: BaseException) -> Self:
        return cls(f"Cannot write {what}: {getattr(cause, 'strerror', None) or first_line(cause)}.")


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded. Asking whether the result exists cannot raise."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        path.exists()
    except OSError as error:
        cause = "its name is too long" if error.errno == errno.ENAMETOOLONG else error.strerror
        raise BadInputError(f"Cannot use the path {str(path)[:200]}: {cause}.") from error
    return path


class UndecodableError(BadInputError):
    """A file is not text in the encoding that it was read with."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """A byte-order mark decides, else `encoding`, else UTF-8. Lines end in a line feed.

    Only a file of the data is given an `encoding`, and only then does a failure name that key.
    """
    try:
        codec = codecs.lookup(encoding or "utf-8")
        text: str = webencodings.decode(path.read_bytes(), webencodings.Encoding(codec.name, codec), "strict")[0]
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise _undecodable(path, error.object[: error.start].count(b"\n") + 1, error.encoding, encoding) from error
    if "\0" in (text := text.rstrip("\0\x1a")):
        raise _undecodable(path, text.partition("\0")[0].count("\n") + 1, codec.name, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _undecodable(path: Path, line: int, tried: str, asked: str | None) -> UndecodableError:
    fix = "Save it as UTF-8."
    if asked is not None:
        fix = (
            "Name its encoding, as in data.encoding=cp1252 (Western), cp1251 (Cyrillic), gbk (Chinese) or utf-16-le. "
            'Or save it again: in a spreadsheet, as "CSV UTF-8".'
        )
    return UndecodableError(f"{path}:{line}: this line is not {tried} text. {fix}")


def read_versioned_json(text: str, origin: object, newest: int) -> dict[str, Any]:
    """Parse a stored JSON object, and refuse one that a later release wrote."""
    try:
        stored = json.loads(text)
    except ValueError as error:
        raise BadInputError(f"{origin} is damaged: {error}.") from error
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        raise BadInputError(f"{origin} was not written by Parfocal: it has no format version.")
    if stored["version"] > newest:
        raise BadInputError(
            f"{origin} has format version {stored['version']}, and this release reads up to {newest}. Upgrade Parfocal."
        )
    return stored


def flush_to_disk(path: Path) -> None:
    """Make a file, or a folder's entries, survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such thing
                raise
        finally:
            os.close(descriptor)


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Explain what the system refuses in this block."""
    try:
        yield
    except OSError as error:
        raise WriteError.of(what, error) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` only if the block ends without an error."""
    temporary = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        with writing(path):
            temporary.unlink(missing_ok=True)
            yield temporary
            flush_to_disk(temporary)
            temporary.replace(path)
            with suppress(PermissionError):  # a folder may take files and not be readable
                flush_to_disk(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as temporary:
        shutil.copyfile(source, temporary)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def check_writable(path: Path, what: str) -> None:
    """Refuse an output path before any work is spent on it."""
    existing = next(parent for parent in path.absolute().parents if parent.exists())
    if not existing.is_dir():
        raise BadInputError(f"Cannot write {what} to {path}: {existing} is a file.")
    if not os.access(path if path.is_dir() else existing, os.W_OK):
        raise BadInputError(f"Cannot write {what} to {path}: the folder is read-only.")


def is_pattern(path: Path) -> bool:
    """Whether it stands for several files, by braces or wildcards."""
    return any(mark in str(path) for mark in "{*?[") and not path.exists()
