"""What stored runs have settled about images: how they divided theirs, and which they trained on."""

from pathlib import Path

import numpy as np

from parfocal.config.loader import is_run
from parfocal.config.recipe import Recipe
from parfocal.data.splits.assignment import TRAIN, Assignment, Lineage, Seen
from parfocal.tasks import task_spec
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.inventory import listed_classes, listed_images
from parfocal.training.runs.pseudo_labels import PseudoLabels

_DEEPEST_WEIGHTS = 3
"""A checkpoint's lie so many folders down in its run."""


def lineage_of(folder: RunFolder | None) -> Lineage:
    """For opening the data of that same run again."""
    if folder is None:
        return Lineage()
    record = folder.read_record()
    classes = record.classes or listed_classes(folder.inventory)
    return Lineage(_assignment(folder), is_of_first_release=record.version == 1, classes=classes)


def seen_by_sources(recipe: Recipe) -> tuple[Seen, ...]:
    """The labelled images of the runs that the starting weights and the teacher come from."""
    sources = map(Path, recipe.source_models())
    runs = [next(filter(is_run, (path, *path.parents[:_DEEPEST_WEIGHTS])), None) for path in sources if path.exists()]
    return tuple(seen for run in dict.fromkeys(runs) if run and (seen := seen_by(RunFolder(run))))


def seen_by(folder: RunFolder) -> Seen | None:
    """None for a run that saw no labels."""
    record, assignment = folder.read_record(), _assignment(folder)
    if not task_spec(record.task).data.LEARNS_LABELS:
        return None
    names = listed_images(folder.inventory, record.data[TRAIN].samples)
    digests = np.empty(0, np.uint64) if assignment is None else assignment.trained_on
    if folder.pseudo_labels.exists():
        taught = PseudoLabels.read(folder.pseudo_labels).digests
        digests = np.union1d(digests, taught[taught > 0])
    return Seen(str(folder.path), digests, names)


def _assignment(folder: RunFolder) -> Assignment | None:
    return Assignment.read(folder.assignment) if folder.assignment.exists() else None
