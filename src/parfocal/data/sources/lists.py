"""List files: one `path label` per line."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.files import read_text
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.decoding import IMAGE_SUFFIXES
from parfocal.data.sources.folders import class_name
from parfocal.data.stores import Files

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
_END_OF_PATH = re.compile(rf"(?:{_SUFFIX})[\"']?(?=\s)", re.IGNORECASE)
_SPLITS = ("train", "val")
_WHOLE_NUMBER = re.compile(r"(\d+)\.0+")


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    """MMPretrain's layout, in which `meta/val.txt` lists the images in `val/`."""
    if not (folder / "train").is_dir() or not any((folder / "meta" / f"{name}.txt").is_file() for name in _SPLITS):
        return None
    train, val = (
        listed if (listed := folder / "meta" / f"{name}.txt").is_file() else folder / name for name in _SPLITS
    )
    return train, val if val.exists() else None


def usual_root(path: Path) -> Path:
    split = path.parent.parent / path.stem
    return split if path.parent.name == "meta" and split.is_dir() else path.parent


def read_list(path: Path, root: Path, class_count: int | None = None) -> Dataset:
    find = file_finder(root)
    paths, names = [], []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (line := line.strip()):
            continue
        readings = list(_readings(line))
        if found := next(((file, label) for written, label in readings if (file := find(written))), None):
            paths.append(found[0])
            names.append(class_name(whole[1] if (whole := _WHOLE_NUMBER.fullmatch(found[1])) else found[1]))
            if class_count and not (names[-1].isdecimal() and len(names[-1]) < 19 and int(names[-1]) < class_count):
                raise label_outside(f"{path}:{number}", names[-1], class_count)
        elif line.startswith("#"):
            continue
        elif not readings or find(line):
            raise BadInputError(f"{path}:{number}: expected `path label`, with a space or tab between: {line[:100]!r}.")
        else:
            raise BadInputError(
                f"{path}:{number}: there is no image {readings[0][0][:200]!r} in {root}. "
                "Each line is `path label`; if the paths start from another folder, set data.root."
            )
    if not paths:
        raise BadInputError(f"{path} lists no images. Each line is `path label`.")
    if 0 < len(words := [name for name in names if not (name.isascii() and name.isdecimal())]) < len(names) / 2:
        log.warning(
            f"Most labels in {path} are whole numbers, but these are classes too: {some_of(sorted(set(words)))}."
        )
    if class_count:
        labels = np.fromiter(map(int, names), np.int64, len(names))
        return Dataset(str(path), Files(root, paths), np.arange(len(paths)), labels, Numbers(class_count))
    return Dataset.from_names(str(path), Files(root, paths), names)


def label_outside(place: str, label: object, class_count: int) -> BadInputError:
    return BadInputError(
        f"{place}: the label {label} is not one of the {class_count:,} classes, which count from 0. "
        "Correct it, or set recognize.classes."
    )


def _readings(line: str) -> Iterator[tuple[str, str]]:
    """Ways to cut a line into path and label, likeliest first. Both may hold spaces."""
    cuts = [found.end() for found in _END_OF_PATH.finditer(line)] + [line.rfind("\t"), line.rfind(" ")]
    for cut in cuts:
        written, label = (unquoted(part.strip()) for part in (line[:cut], line[cut:]))
        if cut > 0 and written and label and "\t" not in label:
            yield written, " ".join(label.split())


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def file_finder(root: Path) -> Callable[[str], str | None]:
    """Finds a file as it is really spelled. One listing per folder is far quicker than asking for each file."""

    @functools.cache
    def listing(folder: str) -> frozenset[str]:
        try:
            with os.scandir(root / folder) as entries:
                return frozenset(entry.name for entry in entries if not entry.is_dir())
        except (OSError, ValueError):
            return frozenset()

    def spellings(written: str) -> Iterator[str]:
        yield written
        yield from (unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))

    def find(written: str) -> str | None:
        for spelling in spellings(written):
            folder, name = os.path.split(spelling)
            if name in listing(folder):
                return spelling
        return None

    return find
