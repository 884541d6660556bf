"""How a task's images are read and split. The base class serves any task that scores each image by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from parfocal.config.recipe import Recipe
from parfocal.data.audit.wrong_labels import Suspect, suspect_classes
from parfocal.data.dataset import Dataset, Indices, Values
from parfocal.data.splits.assignment import HELD_OUT, TEST, TRAIN, VAL, Lineage
from parfocal.data.splits.reader import Reader
from parfocal.data.splits.sets import Divider, Splits, divided
from parfocal.data.splits.splitter import divide, undivided
from parfocal.tasks import task_spec

R = TypeVar("R", bound=Recipe)
_NAMES_SHOWN = 6


@dataclass(frozen=True)
class TaskData(Generic[R]):
    HOLD_OUT: ClassVar[float] = 0.1
    """Of the training images, where no validation split comes with them."""
    LABELS: ClassVar[str] = "classes"
    NESTS_CLASSES: ClassVar[bool] = False
    """Whether several levels of folders may name a class together."""
    LEARNS_LABELS: ClassVar[bool] = True
    """Whether a later run must not be scored on what this one has trained on."""

    recipe: R
    """With its splits located, except for `own_validation` and `check_test`."""
    size: tuple[int, int]
    lineage: Lineage

    def reader(self) -> Reader:
        return Reader(self.recipe.data, self.size, self.lineage)

    def open(self) -> Splits:
        reader = self.reader()
        train = reader.training()
        return divided(train, self.scored_sets(reader, train), self.recipe, self.lineage, self._divide)

    def scored_sets(self, reader: Reader, train: Dataset) -> dict[str, Dataset]:
        """Those that the recipe names, by its key, with the test last."""
        given = {VAL + name: images for name, images in reader.validation().items()}
        return given | ({} if (test := reader.test()) is None else {TEST: test})

    def strata(self, images: Dataset, groups: Indices) -> Dataset:
        """With the classes that each split gets its share of."""
        return images

    def shares_labels(self, images: Dataset, train: Dataset) -> bool:
        """Whether a label means the same in both. Other people's identities do not."""
        return images.classes == train.classes

    def suspects(self, sets: Sequence[Dataset], features: Values, groups: Indices) -> list[Suspect]:
        """The labels that the other images speak against, the most suspect first. The sets count as one."""
        return suspect_classes(sets, features, groups)

    def own_validation(self, train: Path, val: Path | None) -> str | dict[str, str] | None:
        """What `data.val=auto` becomes, from the splits that were found. None holds some out."""
        return None if val is None else str(val)

    def check_test(self, images: Dataset) -> None:
        """Refuse a test split that was found, if it cannot be scored."""

    def classes_to_assume(self) -> int:
        """For a plan without data."""
        return 1000

    def summary(self, splits: Splits) -> str:
        """What was read, in three lines."""
        train, parts = splits.train, [f"{len(splits.train):,} images to train on"]
        roles = [(f"to validate on{f' ({name})' * (name != 'val')}", images) for name, images in splits.val.items()]
        for role, images in [*roles, *([] if splits.test is None else [("to test on", splits.test)])]:
            is_held_out = role.startswith("to validate") and isinstance(self.recipe.data.val, float)
            source = (
                ", set aside to check the model"
                if is_held_out
                else ""
                if images.origin == train.origin
                else f" from {images.origin}"
            )
            parts.append(f"{len(images):,} {role}{source}")
        read = f"Read {train.origin}{f': {train.reading}' * bool(train.reading)}."
        return "\n".join(filter(None, [read, f"{'; '.join(parts)}.", self.labels_text(train)]))

    def labels_text(self, train: Dataset) -> str:
        if not any(first := train.classes[:_NAMES_SHOWN]):
            return ""
        count, several = len(train.classes), ", several to an image" * (train.label_sets is not None)
        return f"{count:,} {self.LABELS}{several}: {', '.join(map(repr, first))}{', ...' * (count > len(first))}"

    def each_apart(self) -> Splits:
        """Every set as it is, with or without labels."""
        reader = replace(reader := self.reader(), how={**reader.how, "needs_labels": False})
        return Splits(reader.training(), reader.validation(), test=reader.test())

    def open_for_check(self) -> Splits:
        return self.open()

    def training_split(self) -> Splits:
        """A finished run's training images and its hold-out, for work that needs no labels. No other set is opened."""
        fraction = self.recipe.data.val if isinstance(self.recipe.data.val, float) else 0.0
        recipe = self.recipe.changed(data={"val": fraction, "test": False}, evaluate={"folds": None, "fold": None})
        return replace(self, recipe=recipe).split_alone(self.reader().training(needs_labels=False))

    def split_alone(self, images: Dataset) -> Splits:
        """As the run split them, if they are still the same."""
        stored, holds_out = self.lineage.assignment, bool(self.recipe.data.val)
        if stored is not None:
            names, source = (TRAIN, HELD_OUT) if holds_out else (TRAIN,), images.fingerprint()
            own = {name: part for name, part in stored.parts.items() if name in names and part.source == source}
            if len(own) == len(names):
                return Splits.of(images, {}, replace(stored, parts=own))
        return divided(images, {}, self.recipe, self.lineage, self._divide if holds_out else undivided)

    @property
    def _divide(self) -> Divider:
        return partial(divide, stratify=self.strata)


def task_data(recipe: Recipe, size: tuple[int, int] = (0, 0), lineage: Lineage | None = None) -> TaskData[Any]:
    """`size` is that of made-up images."""
    return task_spec(recipe.task).data(recipe, size, lineage or Lineage())
