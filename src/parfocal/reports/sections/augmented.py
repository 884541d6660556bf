"""A sheet of training images, each augmented several times."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from markupsafe import Markup
from torch import Tensor

from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import decided
from parfocal.data.batches import Order, TrainingBatches, Transform
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.html.markup import joined, note
from parfocal.reports.html.pictures import as_picture, cell, evaluation_view, inline, sheet
from parfocal.tasks.classify.mixup import Mixer
from parfocal.tasks.dino.multi_crop import MultiCrop

_ROWS, _DRAWS = 4, 7
_MOST_TRIES = 100


def augmented_samples(context: ReportContext) -> Markup:
    context.check_wanted("augment.custom")
    images, recipe, preprocessing = context.training_images, context.recipe, context.run.record.preprocessing
    candidates = context.shuffled(len(images), "augmented")[:_MOST_TRIES].tolist()
    readable = ((index, view) for index in candidates if (view := evaluation_view(images, index, preprocessing)))
    if not (plain := dict(islice(readable, _ROWS))):
        raise UnavailableError(f"The images of {images.origin} cannot be read.")
    columns = list(islice(_draws(images.subset(np.array(list(plain))), recipe, preprocessing), _DRAWS))
    widest, rows = max(column.shape[3] for column in columns), []
    for row, (index, view) in enumerate(plain.items()):
        is_labelled = recipe.task != "dino" and not context.run.is_multi_label
        rows.append([cell(inline(view, images.name(index)), images.classes[images.label(index)] * is_labelled)])
        for column in columns:
            scale = f"--scale:{column.shape[3] / widest:.0%}"
            rows[-1].append(cell(inline(as_picture(column[row], preprocessing), "augmented", style=scale)))
    what = "its crops, the local ones to scale" if recipe.task == "dino" else "draws of the recipe's augmentation"
    mixed = " Mixup and CutMix blend the rows." if recipe.augment.mixup or recipe.augment.cutmix else ""
    return joined(note(f"On the left a training image as evaluation would see it, then {what}.{mixed}"), sheet(rows))


def _draws(images: Dataset, recipe: Recipe, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """One view of all the images at a time, without end."""
    size = len(images)
    order = Order(size, recipe.seed, shuffle=False)
    batches = TrainingBatches(images, _transform(recipe, preprocessing), order, size, range(size))
    mixer = Mixer(recipe.augment, recipe.seed, size, size, preprocessing.for_training(recipe.augment).size)
    for step in count():
        for view in batches[step].images:
            mix = mixer.plan(step)
            yield view if mix is None else mix.images(view.float(), view[mix.partners].float()).round().byte()


def _transform(recipe: Recipe, preprocessing: Preprocessing) -> Transform:
    if recipe.task != "dino":
        return Augmentation(recipe.augment, preprocessing, recipe.data.scaled_decode)
    local = decided(recipe.dino.views.local_size)
    size = (local, local) if isinstance(local, int) else local
    return MultiCrop(recipe.dino.views, recipe.augment, preprocessing, size, recipe.data.scaled_decode)
