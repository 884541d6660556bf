"""`data.unlabelled`: reading those images, and finding the ones that must not be trained on."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from parfocal.config.sections.data import Data, Table
from parfocal.core.errors import BadInputError
from parfocal.core.messages import quiet
from parfocal.data.audit.components import components
from parfocal.data.audit.duplicates import find_duplicates
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.splits.hold_out import Mask
from parfocal.data.splits.reader import open_split
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.splitter import SampleGroups

UNLABELLED = "data.unlabelled"


def open_unlabelled(data: Data, train: Dataset, size: tuple[int, int]) -> Dataset:
    """Any source of images. Labels that it may have are not read."""
    where = str(data.unlabelled)
    _refuse_as_class(Path(where), train)
    plain = data.model_copy(update={"table": Table(), "classes": None, "multi_label": "auto"})
    try:
        with quiet():
            found = open_split(where, plain, size, needs_labels=False, known=("",))
    except BadInputError as error:
        raise BadInputError(f"{UNLABELLED}: {error}") from error
    return Dataset(found.origin, found.store, found.rows, np.zeros(len(found), np.int64), ("",), columns=found.columns)


def _refuse_as_class(folder: Path, train: Dataset) -> None:
    if folder.parent.resolve() == Path(train.origin).resolve() and folder.name in train.classes:
        raise BadInputError(
            f"{UNLABELLED}: {folder} lies among the class folders of {train.origin}, where it would be the class "
            f"{folder.name!r}. Move it out of there."
        )


@dataclass(frozen=True)
class Screening:
    """With an entry for each unlabelled image."""

    is_scored: Mask
    """It is a validation or test image, or belongs with one."""
    is_repeat: Mask
    """It is a copy of a training image, or of an earlier unlabelled one."""
    groups: Indices

    @classmethod
    def of(cls, unlabelled: Dataset, splits: Splits, group: str | bool) -> "Screening":
        scored = [*splits.val.values(), *([] if splits.test is None else [splits.test])]
        sets = [replace(one, groups=None) for one in (splits.train, *scored, unlabelled)]
        trained, labelled = len(splits.train), sum(map(len, sets[:-1]))
        if group is False:  # which parts anything, but is no leave to train on what is scored
            copies = find_duplicates(sets)
            groups = components(len(copies.digests), copies.links)
        else:
            ties = SampleGroups.among(sets, group, most_decoded=math.inf)  # the teacher will decode them all anyway
            copies, groups = ties.copies, ties.groups
        is_repeat = copies.digests > 0
        is_repeat[np.unique(copies.digests, return_index=True)[1]] = False
        is_scored = np.isin(groups[labelled:], groups[trained:labelled])
        return cls(is_scored, is_repeat[labelled:] & ~is_scored, groups[labelled:])
