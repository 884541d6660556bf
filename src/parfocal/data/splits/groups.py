"""What the data itself says belongs together: the images of a patient, a lesion, a video."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from parfocal.core.errors import BadInputError, some_of, suggestion
from parfocal.data.class_names import class_name
from parfocal.data.dataset import Column, Dataset, Indices
from parfocal.data.readers.tables.grids import column_key
from parfocal.data.readers.tables.label_cells import SUBJECT_COLUMN, SUBJECTS, label_name

_SUBJECT_IN_PATH = re.compile(rf"(?<![a-z])((?:{SUBJECTS})[-_ ]?\d+)", re.IGNORECASE)
_GROUP_COLUMN = re.compile(r".*(id|no|nr|num|number)|group|case|study|slide|video|scene|series|sequence|session")
_MISSING = frozenset({"", "-", "?", "-1", "na", "n/a", "nan", "none", "null", "unknown"})
_FEW = 4
_MANY = 10
"""With fewer values, a column or a level of folders is more likely a site, a sex or a part of a download."""


@dataclass(frozen=True)
class Grouping:
    title: str
    column: Column
    """The name of each image's group, for the sets one after another. An empty one is no group."""
    is_certain: bool
    """Whether the user or its name says that it is a group. Otherwise it only looks like one."""

    @property
    def members(self) -> Indices:
        return np.flatnonzero(np.array(list(map(bool, self.column.values)))[self.column.codes])


def find_groupings(sets: Sequence[Dataset], asked: str) -> list[Grouping]:
    """The surest first. `sets` starts with the training images, which alone decide what counts."""
    if asked != "auto":
        return [_named(sets, asked)]
    train, found = sets[0], []
    for title in train.columns:
        named = SUBJECT_COLUMN.fullmatch(column_key(title))
        # A bare `lesion` or `person` with a few values says whether there is one, or of what kind.
        is_subject = bool(named and (named[2] or named[1] == "patient" or len(train.columns[title].values) > _FEW))
        grouping = _from_column(sets, title, is_certain=is_subject)
        found += [grouping] if is_subject or _looks_like_groups(grouping, title, train) else []
    if train.paths() is not None:
        found += filter(None, [_from_pattern(sets, _SUBJECT_IN_PATH, "the subject in their paths"), _subfolders(sets)])
    useful = [one for one in found if _repeats(one) and not _is_the_label(one, train)]
    certain = [one for one in useful if one.is_certain]
    is_enough = any(2 * len(_of_training(one, train)[0]) > len(train) for one in certain)
    return certain + [one for one in useful if not (one.is_certain or is_enough)]


def _named(sets: Sequence[Dataset], asked: str) -> Grouping:
    train, titles = sets[0], list(sets[0].columns)
    if title := next((title for title in titles if column_key(title) == column_key(asked) != ""), None):
        return _from_column(sets, title, is_certain=True)
    if asked == "folder":
        folders = ("/".join(before + after) for before, after, _ in _around_classes(sets, by_image=True))
        grouping = Grouping("their folders", Column.of(folders), is_certain=True)
        if len(np.unique(grouping.column.codes[: len(train)])) < 2:
            raise BadInputError(f"data.group is folder, and {train.origin} has no folders but those of its classes.")
        return grouping
    known = f"{suggestion(asked, titles)} Its other columns are {some_of(titles, 20)}." if titles else ""
    try:
        found = _from_pattern(sets, re.compile(asked), f"the pattern {asked!r}")
    except re.error as error:
        raise BadInputError(f"data.group: {asked!r} is no column, and no regular expression: {error}.{known}") from None
    if found is None or len(np.unique(found.column.codes[found.members])) < 2:
        example = next(_paths(train))
        raise BadInputError(
            f"data.group: {asked!r} is no column of {train.origin}, and as a regular expression it finds no groups "
            f"in paths such as {example!r}.{known}"
        )
    return found


def _from_column(sets: Sequence[Dataset], title: str, *, is_certain: bool) -> Grouping:
    def names(images: Dataset) -> Iterable[str]:
        column = next((one for name, one in images.columns.items() if column_key(name) == column_key(title)), None)
        if column is None:
            return [""] * len(images)
        tidy = ["" if (name := label_name(value).casefold()) in _MISSING else name for value in column.values]
        return map(tidy.__getitem__, column.codes[images.rows].tolist())

    return Grouping(f"the column {title!r}", Column.of(chain.from_iterable(map(names, sets))), is_certain)


def _from_pattern(sets: Sequence[Dataset], pattern: re.Pattern[str], title: str) -> Grouping | None:
    """A group is named by what the pattern captures, or else by all that it matches."""
    matches = (pattern.search(path) for images in sets for path in _paths(images))
    column = Column.of("/".join(found.groups("")) or found[0] if found else "" for found in matches)
    return Grouping(title, column, is_certain=True) if any(column.values) else None


def _subfolders(sets: Sequence[Dataset]) -> Grouping | None:
    """`CLASS/PATIENT/image`, or in a table `PATIENT/image`."""
    places = [_folders(images) for images in sets]
    parts = list(_around_classes(sets, by_image=False))
    own = parts[: len(places[0].values)]
    if any(has_class for *_, has_class in own):
        # The first level that divides anything: `CLASS/images/PATIENT/` has one name at the first.
        levels = range(max(len(after) for _, after, _ in own))
        level = next((at for at in levels if len({after[at] for _, after, _ in own if after[at:]}) > 1), None)
        names = ["" if level is None else "".join(after[level : level + 1]) for _, after, _ in parts]
    else:
        names = ["/".join(before) for before, *_ in parts] if len({*map(str, own)}) >= _MANY else []
    if not any(names):
        return None
    starts, column = np.cumsum([0, *(len(place.values) for place in places)]), Column.of(names)
    codes = np.concatenate([column.codes[start + place.codes] for start, place in zip(starts, places, strict=False)])
    return Grouping("their subfolders", Column(column.values, codes), is_certain=False)


def _around_classes(sets: Sequence[Dataset], *, by_image: bool) -> Iterator[tuple[list[str], list[str], bool]]:
    """The folders above and below that of the class, and whether there is one: by image, or as in `_folders`."""
    for images in sets:
        folders, parts = _folders(images), []
        for folder, first in zip(folders.values, np.unique(folders.codes, return_index=True)[1], strict=True):
            names, label = [class_name(name) for name in folder.split("/") if name], images.classes[images.label(first)]
            at = names.index(label) if label in names else len(names)
            parts.append((names[:at], names[at + 1 :], label in names))
        yield from map(parts.__getitem__, folders.codes.tolist()) if by_image else parts


def _folders(images: Dataset) -> Column:
    return Column.of(map(posixpath.dirname, _paths(images)))


def _paths(images: Dataset) -> Iterator[str]:
    paths = images.paths()
    return map(str, images.rows.tolist()) if paths is None else paths


def _of_training(grouping: Grouping, train: Dataset) -> tuple[Indices, Indices]:
    """The groups and the labels of the training images that have a group."""
    members = grouping.members[grouping.members < len(train)]
    return grouping.column.codes[members], train.labels[members]


def _repeats(grouping: Grouping) -> bool:
    return len(np.unique(grouping.column.codes[grouping.members])) < len(grouping.members)


def _is_the_label(grouping: Grouping, train: Dataset) -> bool:
    """Each class has one group, as when the classes are the people themselves."""
    groups, labels = _of_training(grouping, train)
    pairs = np.unique(groups * len(train.classes) + labels).tolist()
    if len(pairs) > len(np.unique(labels)):
        return False
    names = (divmod(pair, len(train.classes)) for pair in pairs)
    is_named_alike = all(
        column_key(grouping.column.values[one]) in column_key(train.classes[its]) for one, its in names
    )
    return is_named_alike or not grouping.is_certain or len(pairs) >= _MANY


def _looks_like_groups(grouping: Grouping, title: str, train: Dataset) -> bool:
    """Many values, and either a name that says so, or one label for all images of each value."""
    groups, labels = _of_training(grouping, train)
    count, classes = len(np.unique(groups)), len(np.unique(labels))
    if count < max(_MANY, 2 * classes):
        return False
    is_nested = 2 * count <= len(groups) and len(np.unique(groups * len(train.classes) + labels)) == count
    return (is_nested and classes > 1) or bool(_GROUP_COLUMN.fullmatch(column_key(title)))
