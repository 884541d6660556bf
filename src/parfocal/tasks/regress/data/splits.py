"""A regression's splits: stratified by value, and grouped as a classifier's are."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parfocal.core.errors import some_of
from parfocal.data.audit.ridge import cross_val_predict
from parfocal.data.audit.wrong_labels import Suspect, ranked
from parfocal.data.dataset import Dataset, Indices, Values
from parfocal.data.splits.reader import Reader
from parfocal.data.splits.task_data import TaskData
from parfocal.tasks.regress.config import RegressRecipe
from parfocal.tasks.regress.data.reader import ValuedImages, ValueReader, valued
from parfocal.tasks.regress.metrics import METRICS

_MOST_STRATA = 10
_GROUPS_PER_STRATUM = 10
_FAR_OFF = 4.5
"""Median errors, which for normal ones is three standard deviations."""


class RegressData(TaskData[RegressRecipe]):
    def reader(self) -> ValueReader:
        return ValueReader(self.recipe.data, self.size, self.lineage, decimal=self.recipe.regress.decimal)

    def scored_sets(self, reader: Reader, train: Dataset) -> dict[str, Dataset]:
        assert isinstance(reader, ValueReader) and isinstance(train, ValuedImages)  # noqa: PT018
        reader.expected = train.targets
        sets = super().scored_sets(reader, train).items()
        return {name: valued(images).in_order_of(train.targets, "the training data") for name, images in sets}

    def strata(self, images: Dataset, groups: Indices) -> Dataset:
        """Ranges with about as many images each, and enough groups to hold one out."""
        if not isinstance(images, ValuedImages):
            return images
        count = min(_MOST_STRATA, max(1, len(np.unique(groups)) // _GROUPS_PER_STRATUM))
        used, labels = np.unique((images.ranks() * count).astype(np.int64), return_inverse=True)
        names = [f"values from the {rank * 100 // count}th percentile on" for rank in used.tolist()]
        return replace(images, labels=labels, classes=tuple(names))

    def shares_labels(self, images: Dataset, train: Dataset) -> bool:
        return True

    def suspects(self, sets: Sequence[Dataset], features: Values, groups: Indices) -> list[Suspect]:
        values = np.ma.masked_invalid(np.concatenate([valued(images).values for images in sets]))
        means, spreads = values.mean(0).filled(0), values.std(0).filled(1).clip(1e-300)
        scaled = (values - means) / spreads
        predicted = cross_val_predict(features, scaled.filled(0), groups, np.ones(len(values)))
        errors = np.abs(predicted - scaled).filled(np.nan)
        off = np.nan_to_num(errors / np.nanmedian(errors, 0).clip(1e-12)).max(1)
        suggested = ["; ".join(f"{value:.4g}" for value in own) for own in predicted * spreads + means]
        return ranked(off / (off + _FAR_OFF), off > _FAR_OFF, suggested)

    def labels_text(self, train: Dataset) -> str:
        images, text = valued(train), METRICS["mae"].text
        known = [column[~np.isnan(column)] for column in images.values.T]
        ranges = [f"from {text(one.min())} to {text(one.max())}" if len(one) else "with no value" for one in known]
        return f"To predict: {some_of([f'{name!r} {span}' for name, span in zip(images.targets, ranges, strict=True)])}"

    def classes_to_assume(self) -> int:
        return _MOST_STRATA
