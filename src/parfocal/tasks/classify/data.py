"""A classifier's images. Every set is numbered by the classes of the training images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parfocal.core.errors import some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import TEST, VAL
from parfocal.data.splits.reader import Reader
from parfocal.data.splits.task_data import TaskData
from parfocal.tasks.classify.config import ClassifyRecipe


class ClassifyData(TaskData[ClassifyRecipe]):
    def scored_sets(self, reader: Reader, train: Dataset) -> dict[str, Dataset]:
        if reader.data.multi_label == "auto":
            reader.data = reader.data.model_copy(update={"multi_label": train.label_sets is not None})
        given = {
            VAL + name: named_as(train.classes, images).relabelled(train.classes, "the training data")
            for name, images in reader.validation().items()
        }
        return given | ({} if (test := reader.test()) is None else _of_known_classes(train.classes, test))


def named_as(classes: Sequence[str], val: Dataset) -> Dataset:
    """ImageNet's usual layout has folders of WordNet ids to train on, and a list of their numbers to validate on."""
    numbers = {str(label) for label in range(len(classes))}
    if Path(val.origin).parent.name == "meta" and numbers.issuperset(val.classes) and numbers.isdisjoint(classes):
        return replace(val, classes=tuple(classes[int(name)] for name in val.classes))
    return val


def _of_known_classes(classes: Sequence[str], test: Dataset) -> dict[str, Dataset]:
    test, known = named_as(classes, test), set(classes)
    is_unknown, sets = np.array([name not in known for name in test.classes]), test.all_labels()
    kept = np.flatnonzero(np.bincount(sets.owners, is_unknown[sets.members], len(test)) == 0)
    if len(kept) < len(test):
        names = some_of([repr(test.classes[label]) for label in np.flatnonzero(is_unknown).tolist()])
        log.warning(f"{len(test) - len(kept):,} images of {test.origin} are not scored: training has no class {names}.")
    return {TEST: test.subset(kept).relabelled(classes, "the training data")} if len(kept) and sets.members.size else {}
