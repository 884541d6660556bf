"""Pair lists: PLSC's `pathA<TAB>pathB<TAB>same`, and LFW's `pairs.txt`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.files import read_text
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.decoding import IMAGE_SUFFIXES, decode
from parfocal.data.pairs import Mirrored, PairedImages
from parfocal.data.sources.folders import class_name
from parfocal.data.sources.lists import file_finder, unquoted
from parfocal.data.stores import Files

Line = tuple[int, list[str]]
"""A line's number and its fields."""
_Entry = tuple[list[str], bool]

_SAME = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_MIRRORS_CHECKED = 4
_JPEG_NOISE = 6


def read_lines(path: Path) -> list[Line]:
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), start=1)
    return [(number, _fields(line)) for number, line in lines if line and not line.startswith("#")]


def holds_pairs(lines: Sequence[Line]) -> bool:
    """Whether this is a pair list, and not one of `path label`."""
    first = lines[0][1] if lines else []
    return bool(first) and (_is_lfw_header(first) or sum(map(_is_path, first)) >= 2 or _lfw_entry(first) is not None)


def read_pair_list(path: Path, lines: Sequence[Line], roots: Sequence[Path]) -> PairedImages:
    """The images are in the first of `roots` that has the list's first one."""
    is_lfw = not any(map(_is_path, lines[0][1]))
    entry_of: Callable[[list[str]], _Entry | None] = _lfw_entry if is_lfw else _plsc_entry
    form = "`name i j` or `name1 i name2 j`" if is_lfw else "`pathA<TAB>pathB<TAB>same`, with 1 or 0 for `same`"
    finders = {root: file_finder(root) for root in roots}
    root, places, pairs, same = roots[0], dict[str, int](), list[int](), list[bool]()
    for number, fields in lines[_is_lfw_header(lines[0][1]) :]:
        if (entry := entry_of(fields)) is None:
            raise BadInputError(f"{path}:{number}: expected {form}: {' '.join(fields)[:100]!r}.")
        root = root if same else next((one for one in roots if finders[one](entry[0][0])), root)
        for written in entry[0]:
            if (file := finders[root](written)) is None:
                raise BadInputError(
                    f"{path}:{number}: there is no image {written[:200]!r} in {root}. "
                    "If the paths start from another folder, set recognize.verification.root."
                )
            pairs.append(places.setdefault(file, len(places)))
        same.append(entry[1])
    names = [class_name(file.partition("/")[0]) if is_lfw else "" for file in places]
    images = PairedImages.of(
        Dataset.from_names(str(path), Files(root, places), names), np.reshape(pairs, (-1, 2)), same
    )
    return _without_mirrored_half(images)


def _fields(line: str) -> list[str]:
    return [unquoted(field.strip()) for field in (line.split("\t") if "\t" in line else line.split()) if field.strip()]


def _is_path(field: str) -> bool:
    return field[field.rfind(".") :].lower() in IMAGE_SUFFIXES


def _is_lfw_header(fields: list[str]) -> bool:
    return len(fields) <= 2 and all(field.isdecimal() for field in fields)


def _plsc_entry(fields: list[str]) -> _Entry | None:
    return (fields[:2], _SAME[fields[2].lower()]) if len(fields) == 3 and fields[2].lower() in _SAME else None


def _lfw_entry(fields: list[str]) -> _Entry | None:
    whole = [*fields[:2], fields[0], fields[2]] if len(fields) == 3 else fields
    if len(whole) != 4 or any(map(_is_path, whole)) or not all(number.isdecimal() for number in whole[1::2]):
        return None
    named = zip(whole[::2], whole[1::2], strict=True)
    return [f"{name}/{name}_{number.zfill(4)}.jpg" for name, number in named], whole[0] == whole[2]


def _without_mirrored_half(images: PairedImages) -> PairedImages:
    """PLSC's lists repeat all their pairs mirrored. Left in, each fold would choose its threshold on its own pairs."""
    half = len(images.same) // 2
    if not np.array_equal(images.same[:half], images.same[half:]):
        return images
    for original, mirror in images.pairs[:, 0].reshape(2, half).T[:_MIRRORS_CHECKED]:
        try:
            with images.open(original) as first, Mirrored(images).open(mirror) as second:
                if np.abs(np.asarray(decode(first, 3), np.int16) - np.asarray(second)).mean() > _JPEG_NOISE:
                    return images
        except (OSError, ValueError):  # unreadable, or of different sizes
            return images
    log.info(f"The second half of {images.origin} mirrors the first. It is left out, as the flip test does that.")
    used, pairs = np.unique(images.pairs[:half], return_inverse=True)
    return replace(images.subset(used), pairs=pairs.reshape(-1, 2), same=images.same[:half])
