"""Opening the sets that a recipe names, before any is held out of another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parfocal.config.sections.data import SYNTHETIC, Data
from parfocal.data.class_names import warn_of_lookalikes
from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.readers import find_splits, find_test, open_dataset
from parfocal.data.readers.synthetic import synthetic_dataset
from parfocal.data.readers.tables.split_column import rows_for
from parfocal.data.splits.assignment import Lineage


@dataclass
class Reader:
    """Opens each source once. A table with a split column gives only its rows for the role."""

    data: Data
    size: tuple[int, int]
    lineage: Lineage
    how: Mapping[str, Any] = field(default_factory=dict)
    """More arguments of `open_split`."""
    _opened: dict[str, Dataset] = field(default_factory=dict)

    def training(self, **how: Any) -> Dataset:
        return self.rows(str(self.data.train), "train", **how)

    def validation(self) -> dict[str, Dataset]:
        return {name: self.rows(str(path), "val", "test") for name, path in validation_paths(self.data).items()}

    def test(self) -> Dataset | None:
        where = self.data.test
        return (
            self.rows(str(scored_path(where, "test")), "test", "val")
            if isinstance(where, str) and where != "auto"
            else None
        )

    def read(self, where: str, **how: Any) -> Dataset:
        """All of one source."""
        return open_split(where, self.data, self.size, **how)

    def rows(self, where: str, *roles: str, **how: Any) -> Dataset:
        if (images := self._opened.get(where)) is None or images.classes == ("",):
            images = self._opened[where] = self.read(where, **self.how, **how)
        return images if self.lineage.is_seeded else rows_for(images, *roles)


def validation_paths(data: Data) -> dict[str, Path]:
    """The sets that `data.val` names by path."""
    named = {} if isinstance(data.val, float) else data.val if isinstance(data.val, dict) else {"val": data.val}
    return {name: scored_path(where, "val") for name, where in named.items()}


def scored_path(where: str, role: str) -> Path:
    """A folder with splits inside stands for its validation split, or for its test split."""
    train, val = find_splits(Path(where))
    test = find_test(Path(where)) if train != Path(where) else None
    return (test or val if role == "test" else val or test) or train


def open_split(
    where: str,
    data: Data,
    size: tuple[int, int],
    *,
    needs_labels: bool = True,
    class_depth: int | None = 1,
    class_count: int | None = None,
) -> Dataset:
    if where == SYNTHETIC:
        return synthetic_dataset(data.synthetic, size)
    root = Path(data.root) if data.root else None
    images = open_dataset(
        Path(where), root, needs_labels=needs_labels, class_depth=class_depth, class_count=class_count, data=data
    )
    if not isinstance(images.classes, Numbers):
        warn_of_lookalikes(images.origin, images.classes)
    return images
