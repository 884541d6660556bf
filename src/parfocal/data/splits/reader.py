"""Opening the sets that a recipe names, before any is held out of another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parfocal.config.sections.data import SYNTHETIC, Data
from parfocal.core.errors import BadInputError
from parfocal.core.io.files import UndecodableError, read_text
from parfocal.data.class_names import warn_of_lookalikes
from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.readers import find_splits, is_table, open_dataset
from parfocal.data.readers.named_classes import with_class_names
from parfocal.data.readers.shards.discovery import holds_shards
from parfocal.data.readers.split_names import role_in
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

    @property
    def known(self) -> Sequence[str]:
        """The classes of the training images, once they are read. Before that, those of the stored model."""
        train = self._opened.get(str(self.data.train))
        return self.lineage.classes if train is None or isinstance(train.classes, Numbers) else train.classes

    def training(self, **how: Any) -> Dataset:
        return self.rows(str(self.data.train), "train", **how)

    def validation(self) -> dict[str, Dataset]:
        return {name: self.rows(str(path), "val", "test") for name, path in validation_paths(self.data).items()}

    def test(self) -> Dataset | None:
        where = self.data.test
        return (
            self.rows(str(scored_path(where, "test", self.data)), "test", "val")
            if isinstance(where, str) and where != "auto"
            else None
        )

    def read(self, where: str, **how: Any) -> Dataset:
        """All of one source."""
        return open_split(where, self.data_for(Path(where)), self.size, **how)

    def data_for(self, path: Path) -> Data:
        """A run of version 1 has no `data.encoding`. It took what is no UTF-8 for UTF-16 or Windows-1252."""
        if not self.lineage.is_of_first_release or self.data.encoding != "utf-8":
            return self.data
        texts = [path] if is_table(str(path)) else [folder / "classes.txt" for folder in (path, *path.parents[:2])]
        for text in filter(Path.is_file, texts):
            try:
                read_text(text) if text.suffix.lower() not in (".xlsx", ".xlsm") else None
            except UndecodableError:
                start = text.read_bytes()[:2]
                encoding = "cp1252" if 0 not in start else "utf-16-be" if start[0] == 0 else "utf-16-le"
                return self.data.model_copy(update={"encoding": encoding})
        return self.data

    def rows(self, where: str, *roles: str, **how: Any) -> Dataset:
        if (images := self._opened.get(where)) is None or images.classes == ("",):
            images = self._opened[where] = self.read(where, **{"known": self.known, **self.how, **how})
        return images if self.lineage.is_of_first_release else rows_for(images, *roles)


def validation_paths(data: Data) -> dict[str, Path]:
    """The sets that `data.val` names by path."""
    named = {} if isinstance(data.val, float) else data.val if isinstance(data.val, dict) else {"val": data.val}
    return {name: scored_path(where, "val", data) for name, where in named.items()}


def scored_path(where: str, role: str, data: Data | None = None) -> Path:
    """A folder with splits inside stands for its validation split, or for its test split."""
    path = Path(where)
    try:
        train, val, test = find_splits(path, data)
    except BadInputError:  # it is what was asked for, and reading it says what it lacks
        train, val, test = find_splits(path, data, needs_labels=False)
    # A set to score may have only one class, whose own subfolders are then no classes.
    is_class = train.parent == path and train.name != path.name and train.is_dir() and not role_in(train.name)
    is_class = is_class and not holds_shards(train)
    return (test or val if role == "test" else val or test) or (path if is_class else train)


def open_split(where: str, data: Data, size: tuple[int, int], **how: Any) -> Dataset:
    """`how` has the fields of `Wanted`."""
    if where == SYNTHETIC:
        return synthetic_dataset(data.synthetic, size)
    images = open_dataset(Path(where), data.model_copy(update={"root": data.root_for(where)}), **how)
    images = with_class_names(images, data, is_table=is_table(where), needs_labels=how.get("needs_labels", True))
    if not isinstance(images.classes, Numbers):
        warn_of_lookalikes(images.origin, images.classes)
    return images
