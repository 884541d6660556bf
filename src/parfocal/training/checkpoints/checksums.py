"""CRC-32s that tell a damaged file. They guard against accidents, and not against forgery."""

import json
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from parfocal.core.system.processes import usable_cores

_BLOCK = 1 << 20
_MOST_THREADS = 4


def file_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    with ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()), "checksum") as threads:
        return dict(zip(names, threads.map(_file_checksum, (folder / name for name in names)), strict=True))


def json_checksum(value: object) -> str:
    """Of the value, so that the spacing of the file that holds it does not matter."""
    return _shown(zlib.crc32(json.dumps(value).encode()))


def _file_checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return _shown(crc)


def _shown(crc: int) -> str:
    return f"crc32:{crc:08x}"
