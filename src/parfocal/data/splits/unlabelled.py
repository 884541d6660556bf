"""`data.unlabelled`: reading those images, and finding the ones that must not be trained on."""

import math
import posixpath
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from parfocal.config.sections.data import Data, Table
from parfocal.core.errors import BadInputError
from parfocal.core.messages import quiet
from parfocal.data.audit.components import components
from parfocal.data.audit.duplicates import Digests, find_duplicates
from parfocal.data.class_names import class_name
from parfocal.data.dataset import Column, Dataset, Indices, Mask
from parfocal.data.splits.reader import open_split
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.splitter import SampleGroups

UNLABELLED = "data.unlabelled"


def open_unlabelled(data: Data, train: Dataset, size: tuple[int, int]) -> Dataset:
    """Any source of images. Labels that it may have are not read."""
    where = str(data.unlabelled)
    _refuse_as_class(Path(where), train)

    def read(table: Table) -> Dataset:
        plain = data.model_copy(update={"table": table, "classes": None, "multi_label": "auto"})
        with quiet():
            return open_split(where, plain, size, needs_labels=False, known=("",))

    try:
        found = read(Table(image_column=data.table.image_column, sheet=data.table.sheet))
    except BadInputError as error:
        try:
            found = read(Table())  # those keys may be meant for the labelled table alone
        except BadInputError:
            raise BadInputError(f"{UNLABELLED}: {error}") from error
    return Dataset(found.origin, found.store, found.rows, np.zeros(len(found), np.int64), ("",), columns=found.columns)


def _refuse_as_class(folder: Path, train: Dataset) -> None:
    if folder.parent.resolve() == Path(train.origin).resolve() and folder.name in train.classes:
        raise BadInputError(
            f"{UNLABELLED}: {folder} lies among the class folders of {train.origin}, where it would be the class "
            f"{folder.name!r}. Move it out of there."
        )


def _in_folders(images: Dataset, names: set[str]) -> Mask:
    """Without class folders to go by, a group's folder is known by its name, at any depth."""
    if not names or (paths := images.paths()) is None:
        return np.zeros(len(images), bool)
    folders = Column.of(map(posixpath.dirname, paths))
    levels = (class_name(folder).casefold().split("/") for folder in folders.values)
    runs = (("/".join(own[start:end]) for start, end in combinations(range(len(own) + 1), 2)) for own in levels)
    return np.array([not names.isdisjoint(own) for own in runs], bool).take(folders.codes)


@dataclass(frozen=True)
class Screening:
    """With an entry for each unlabelled image."""

    is_scored: Mask
    """It is a validation or test image, or belongs with one."""
    is_repeat: Mask
    """It is a copy of a training image, or of an earlier unlabelled one."""
    groups: Indices
    digests: Digests

    @classmethod
    def of(cls, unlabelled: Dataset, splits: Splits, group: str | bool) -> "Screening":
        scored = [*splits.val.values(), *([] if splits.test is None else [splits.test])]
        sets = [replace(one, groups=None) for one in (splits.train, *scored, unlabelled)]
        trained, labelled = len(splits.train), sum(map(len, sets[:-1]))
        names = set[str]()
        if group is False:  # which parts anything, but is no leave to train on what is scored
            copies = find_duplicates(sets)
            groups = components(len(copies.digests), copies.links)
        else:
            ties = SampleGroups.among(sets, group, most_decoded=math.inf)  # the teacher will decode them all anyway
            copies, groups = ties.copies, ties.groups
            columns = (one.column for one in ties.groupings)
            names = {one.values[code].casefold() for one in columns for code in np.unique(one.codes[trained:labelled])}
        is_repeat = copies.digests > 0
        is_repeat[np.unique(copies.digests, return_index=True)[1]] = False
        is_scored = np.isin(groups[labelled:], groups[trained:labelled]) | _in_folders(unlabelled, names - {""})
        return cls(is_scored, is_repeat[labelled:] & ~is_scored, groups[labelled:], copies.digests[labelled:])
