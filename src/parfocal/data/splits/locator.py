"""Finding the validation and test splits that come with the training data."""

from pathlib import Path
from typing import Any

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log, quiet
from parfocal.data.decode.unreadable import check_readable
from parfocal.data.readers import find_splits, is_table
from parfocal.data.readers.archives import on_disk
from parfocal.data.readers.tables.reader import may_be_divided
from parfocal.data.readers.tables.split_column import roles_in
from parfocal.data.splits.assignment import Lineage
from parfocal.data.splits.task_data import TaskData, task_data


def locate_splits(recipe: Recipe, lineage: Lineage | None = None, *, search: bool = True) -> dict[str, Any]:
    """`data.train`, `data.val` and `data.test`, with the splits found inside the folder or table that is named.

    Without `search`, `data.train` is a stored run's, and is taken as it is. A run of version 1 knows of no split
    column and no test split.
    """
    data, own, is_of_first_release = (
        recipe.data,
        task_data(recipe, lineage=lineage),
        bool(lineage and lineage.is_of_first_release),
    )
    if data.train is None:
        raise BadInputError("The recipe names no data. Add data.train=FOLDER, with one folder of images per class.")
    train, val, test = Path(data.train), None, None
    if search and data.train != SYNTHETIC:
        train, val, test = find_splits(train, data, needs_labels=own.LEARNS_LABELS, may_nest=own.NESTS_CLASSES)
    if "auto" in (data.val, data.test) and not is_of_first_release and (roles := _roles_in_table(train, own)):
        val, test = (found or (train if role in roles else None) for role, found in (("val", val), ("test", test)))
    located = {"train": data.train if data.train == SYNTHETIC else str(train), "val": data.val, "test": data.test}
    if data.val == "auto":
        located["val"] = own.own_validation(train, val) or (0.0 if recipe.evaluate.folds else own.HOLD_OUT)
    if data.test == "auto":
        # Someone who validates on the test split has no other.
        is_taken = test != train and str(test) in data.model_copy(update=located | {"unlabelled": None}).places
        is_usable = (
            test and not (is_taken or is_of_first_release) and (test == train or _can_be_scored(test, train, own))
        )
        located["test"] = str(test) if is_usable else False
    return located


def _roles_in_table(path: Path, own: TaskData[Any]) -> set[str]:
    if not (is_table(str(path)) and may_be_divided(on_disk(path), own.recipe.data)):
        return set()
    with quiet():  # it is read again
        return roles_in(own.reader().read(str(path), needs_labels=False))


def _can_be_scored(test: Path, train: Path, own: TaskData[Any]) -> bool:
    """A test split that nobody asked for must not stop a run."""
    try:
        with quiet():
            reader = own.reader()
            known = reader.read(str(train), needs_labels=False).classes if is_table(str(test)) else ()
            check_readable(images := reader.read(str(test), **reader.how, known=known))
            own.check_test(images)
    except BadInputError as error:
        log.info(f"The test split is not scored. {error}")
        return False
    return True
