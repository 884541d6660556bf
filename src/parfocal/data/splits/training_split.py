"""A finished run's training images, for work that needs no labels."""

from dataclasses import replace

from parfocal.config.recipe import Recipe
from parfocal.data.splits.assignment import HELD_OUT, TRAIN, Lineage
from parfocal.data.splits.sets import Reader, Splits, divided
from parfocal.data.splits.splitter import undivided
from parfocal.tasks.recognize.data.splits import open_identity_splits


def training_split(recipe: Recipe, size: tuple[int, int], lineage: Lineage) -> Splits:
    """With the images that `data.val` holds out of them, if any. No other set is opened."""
    fraction = recipe.data.val if isinstance(recipe.data.val, float) else 0.0
    recipe = recipe.changed(data={"val": fraction, "test": False}, evaluate={"folds": None, "fold": None})
    images = Reader(recipe.data, size, lineage).training(needs_labels=False)
    if recipe.task == "recognize" and len(images.classes) > 1:
        return open_identity_splits(recipe, size, lineage)
    assignment = lineage.assignment
    if assignment is not None and assignment.parts[TRAIN].source == images.fingerprint():
        kept = (TRAIN, HELD_OUT) if fraction else (TRAIN,)
        own = {name: part for name, part in assignment.parts.items() if name in kept}
        if not fraction or (HELD_OUT in own and own[HELD_OUT].source == own[TRAIN].source):
            return Splits.of(images, {}, replace(assignment, parts=own))
    return divided(images, {}, recipe, lineage) if fraction else divided(images, {}, recipe, lineage, undivided)
