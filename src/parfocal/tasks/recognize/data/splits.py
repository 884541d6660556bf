"""The data of a recognition run: identities to train on, and pairs of others to verify."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.core.seeding import numpy_random
from parfocal.data.class_names import is_number
from parfocal.data.dataset import Dataset, Mask, Numbers
from parfocal.data.readers import is_table
from parfocal.data.readers.archives import on_disk
from parfocal.data.splits.assignment import HELD_OUT, TEST, TRAIN, VAL, Assignment, Lineage, Part
from parfocal.data.splits.hold_out import hashes_of, hold_out
from parfocal.data.splits.reader import Reader, scored_path, validation_paths
from parfocal.data.splits.sets import Splits, divided
from parfocal.data.splits.task_data import TaskData
from parfocal.tasks.recognize.config import RecognizeRecipe, Verification
from parfocal.tasks.recognize.data.pair_lists import read_pair_list
from parfocal.tasks.recognize.data.pair_pickles import read_pair_pickle
from parfocal.tasks.recognize.data.pairs import PairedImages, draw_pairs

_FEWEST_IDENTITIES = 2


class RecognizeData(TaskData[RecognizeRecipe]):
    LABELS = "identities"
    NESTS_CLASSES = True

    def reader(self) -> Reader:
        data, depth = self.recipe.data, self.recipe.recognize.identity_depth
        if data.multi_label is True:
            raise BadInputError("Recognition needs one identity for each image. Leave data.multi_label out.")
        data = data.model_copy(update={"multi_label": False})
        return Reader(
            data, self.size, self.lineage, {"class_depth": None if depth == "auto" else depth, "are_identities": True}
        )

    def open(self) -> Splits:
        recipe, lineage, reader = self.recipe, self.lineage, self.reader()
        count, data, by = recipe.recognize.classes, recipe.data, partial(_divide, recipe.recognize.verification)
        train = reader.training(class_count=count)
        if count is not None and len(train.classes) > count:
            raise BadInputError(
                f"{train.origin} has {len(train.classes):,} identities, and recognize.classes is {count:,}."
            )
        given = {VAL + name: images for name, images in self._validation(reader).items()}
        if data.test not in (False, "auto"):
            given[TEST] = _open(scored_path(str(data.test), "test", data), reader, recipe, "test", "val")
        if lineage.is_of_first_release and isinstance(data.val, float) and data.val:
            splits = replace(Splits.of(train, {}, by(train, {}, recipe, lineage, "")), assignment=None)
        else:
            splits = divided(train, given, recipe, lineage, by)
        splits = replace(
            splits,
            train=_renumbered(splits.train) if len(splits.train) < len(train) else splits.train,
            val={name: _paired(images, recipe) for name, images in splits.val.items()},
            test=None if splits.test is None else _paired(splits.test, recipe),
        )
        if count is not None:
            return replace(splits, train=replace(splits.train, classes=Numbers(count)))
        if len(splits.train.classes) < _FEWEST_IDENTITIES:
            raise BadInputError(
                f"{train.origin} has only one identity. Name the folder that holds one folder for each."
            )
        return splits

    def given_pairs(self, trained: Iterable[str] = ()) -> dict[str, PairedImages]:
        """The sets that `data.val` names by path, less the `trained` identities. It opens no training images."""

        def unseen(images: Dataset) -> Dataset:
            if (kept := self.lineage.kept(images)) is not images:
                return kept
            is_new = _without_trained_identities(trained, images)[0]
            return images if is_new.all() else images.subset(np.flatnonzero(is_new))

        return {name: _paired(unseen(images), self.recipe) for name, images in self._validation(self.reader()).items()}

    def own_validation(self, train: Path, val: Path | None) -> str | dict[str, str] | None:
        pickles = sorted(on_disk(train).parent.glob("*.bin")) if train.suffix == ".rec" else []
        return {path.stem: str(train.with_name(path.name)) for path in pickles} or super().own_validation(train, val)

    def check_test(self, images: Dataset) -> None:
        draw_pairs(images, 2, 0)

    def classes_to_assume(self) -> int:
        return self.recipe.recognize.classes or super().classes_to_assume()

    def split_alone(self, images: Dataset) -> Splits:
        return self.open() if len(images.classes) > 1 else super().split_alone(images)

    def _validation(self, reader: Reader) -> dict[str, Dataset]:
        paths = validation_paths(self.recipe.data)
        return {name: _open(path, reader, self.recipe, "val", "test") for name, path in paths.items()}


def _open(path: Path, reader: Reader, recipe: RecognizeRecipe, *roles: str) -> Dataset:
    """With its pairs, if it lists any."""
    settings, path = recipe.recognize.verification, on_disk(path)
    if path.is_file() and path.suffix.lower() == ".bin":
        return read_pair_pickle(path)
    if is_table(str(path)):
        roots = [settings.root] if settings.root else [str(path.parent), *filter(None, [recipe.data.root])]
        if (pairs := read_pair_list(path, list(map(Path, roots)), reader.data_for(path))) is not None:
            return pairs
    return reader.rows(str(path), *roles)


def _paired(images: Dataset, recipe: RecognizeRecipe) -> PairedImages:
    if isinstance(images, PairedImages):
        return images
    return draw_pairs(images, recipe.recognize.verification.pairs, recipe.seed)


def _renumbered(train: Dataset) -> Dataset:
    """Without the identities that are held out. Numbered identities keep their numbers."""
    if isinstance(train.classes, Numbers):
        return train
    present, labels = np.unique(train.labels, return_inverse=True)
    return replace(train, labels=labels, classes=tuple(train.classes[label] for label in present))


def _divide(
    settings: Verification, train: Dataset, given: Mapping[str, Dataset], recipe: Recipe, lineage: Lineage, request: str
) -> Assignment:
    """An identity is a group, and one that is trained on is not scored."""
    held, parts, leaks, source = np.zeros(len(train), bool), {}, {}, train.fingerprint()
    if isinstance(recipe.data.val, float) and recipe.data.val:
        held, leaks[HELD_OUT] = _hold_out(train, recipe.data.val, settings, recipe.seed, lineage)
        parts[HELD_OUT] = Part(source, held, train.labels[held])
    for name, images in given.items():
        kept, leaks[name] = _without_trained_identities(map(train.classes.__getitem__, np.unique(train.labels)), images)
        parts[name] = Part(images.fingerprint(), kept, images.labels[kept] if len(images.classes) > 1 else None)
    return Assignment({TRAIN: Part(source, ~held)} | parts, request, leaks)


def _hold_out(
    images: Dataset, fraction: float, settings: Verification, seed: int, lineage: Lineage
) -> tuple[Mask, str]:
    """Whole identities: first those with enough images for a pair, and that the starting weights have not seen."""
    present, identity, counts = np.unique(images.labels, return_inverse=True, return_counts=True)
    if len(present) < 2 * _FEWEST_IDENTITIES:
        raise BadInputError(
            f"{images.origin} has {len(present)} identities, too few to hold out two and train on two. "
            "Name others in data.val, or set data.val=0."
        )
    is_seen = np.bincount(identity, lineage.barred(images, np.zeros(len(images), np.uint64))) > 0
    if lineage.is_of_first_release:
        hashes = numpy_random(seed, "hold-out").permutation(len(present)).astype(float)
        share = round(len(present) * fraction)
    else:
        hashes = hashes_of(present if isinstance(images.classes, Numbers) else map(images.classes.__getitem__, present))
        share = int(hold_out(np.zeros_like(present), present, hashes, fraction, is_seen).sum())
    most = min(settings.most_held_out, len(present) - _FEWEST_IDENTITIES)
    chosen = np.lexsort((hashes, is_seen, counts < 2))[: min(most, max(_FEWEST_IDENTITIES, share))]
    if leak := f"{lineage.origins} was trained on the held-out identities" * bool(is_seen[chosen].any()):
        log.warning(f"The run has no estimate: {leak}. Name other identities in data.val.")
    return np.isin(identity, chosen), leak


def _without_trained_identities(trained: Iterable[str], scored: Dataset) -> tuple[Mask, str]:
    labels = {scored.classes[label]: label for label in np.unique(scored.labels)}
    shared = [name for name in trained if name in labels]
    kept, everything = ~np.isin(scored.labels, [labels[name] for name in shared]), np.ones(len(scored), bool)
    # Sets that are each numbered from the start share their numbers, and not their people.
    if not shared or (len(shared) == len(labels) and all(map(is_number, shared))):
        return everything, ""
    found = f"{len(shared):,} identities of {scored.origin} are also in the training data ({some_of(shared)})"
    rest = scored.subset(np.flatnonzero(kept))
    if isinstance(rest, PairedImages):
        has_pairs = 0 < rest.same.sum() < len(rest.same)
    else:
        has_pairs = 1 < len(np.unique(rest.labels)) < len(rest)
    log.warning(f"{found}, so {'it is scored without them' if has_pairs else 'its scores say nothing of new ones'}.")
    return (kept, "") if has_pairs else (everything, found)
