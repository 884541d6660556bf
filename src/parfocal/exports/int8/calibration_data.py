"""The images that a finished model is calibrated on."""

from dataclasses import replace

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.task_data import task_data
from parfocal.inference.source import ModelSource

_KEPT_ASIDE_ONE_IN, _MOST_KEPT_ASIDE = 5, 400


def with_located_data(source: ModelSource) -> ModelSource:
    settings = source.settings
    if settings.data.train is None:
        raise BadInputError(f"Calibration needs images, and {source.name} has none. Add data.train=FOLDER.")
    located = locate_splits(settings, source.lineage, search=source.run is None or "data.train" in source.given)
    return replace(source, settings=settings.changed(data=located))


def calibration_pool(source: ModelSource) -> tuple[Dataset, Dataset]:
    """The images to calibrate on, and others to compare on if `data.val` names none. Neither needs labels."""
    settings = source.settings
    splits = task_data(settings, source.metadata.preprocessing.size, source.lineage).training_split()
    pool, held_out = splits.train, next(iter(splits.val.values()), None)
    if held_out is not None or not isinstance(settings.data.val, float) or len(pool) < _KEPT_ASIDE_ONE_IN:
        return pool, held_out or pool
    order = numpy_random(settings.seed, "comparison").permutation(len(pool))
    aside = min(_MOST_KEPT_ASIDE, len(pool) // _KEPT_ASIDE_ONE_IN)
    return pool.subset(np.sort(order[aside:])), pool.subset(np.sort(order[:aside]))
