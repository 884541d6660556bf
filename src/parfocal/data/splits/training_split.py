"""A finished run's training images, for work that needs no labels."""

from dataclasses import replace

from parfocal.config.recipe import Recipe
from parfocal.data.splits.assignment import HELD_OUT, TRAIN, Precedent
from parfocal.data.splits.sets import Reader, Splits, divided
from parfocal.data.splits.splitter import undivided
from parfocal.tasks.recognize.data.splits import open_identity_splits


def training_split(recipe: Recipe, size: tuple[int, int], precedent: Precedent) -> Splits:
    """With the images that `data.val` holds out of them, if any. No other set is opened."""
    fraction = recipe.data.val if isinstance(recipe.data.val, float) else 0.0
    recipe = recipe.changed(data={"val": fraction, "test": False}, evaluate={"folds": None, "fold": None})
    images = Reader(recipe.data, size, precedent).training(needs_labels=False)
    if recipe.task == "recognize" and len(images.classes) > 1:
        return open_identity_splits(recipe, size, precedent)
    division = precedent.division
    if division is not None and division.parts[TRAIN].source == images.fingerprint():
        kept = (TRAIN, HELD_OUT) if fraction else (TRAIN,)
        own = {name: part for name, part in division.parts.items() if name in kept}
        if not fraction or (HELD_OUT in own and own[HELD_OUT].source == own[TRAIN].source):
            return Splits.of(images, {}, replace(division, parts=own))
    return divided(images, {}, recipe, precedent) if fraction else divided(images, {}, recipe, precedent, undivided)
