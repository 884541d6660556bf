"""`check --labels`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress
from pathlib import Path

import numpy as np

from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import autos
from parfocal.core.errors import BadInputError
from parfocal.core.io.csv_table import write_table
from parfocal.core.io.files import user_path
from parfocal.core.io.outputs import Output
from parfocal.data.audit.wrong_labels import (
    MOST_CELLS,
    MOST_IMAGES,
    SuspectLabel,
    can_be_judged,
    labelled,
    suspect_table,
)
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.tones import tones_for
from parfocal.data.splits.task_data import task_data
from parfocal.inference.portfolio_features import portfolio_features
from parfocal.reports.sections.suspects import review_page
from parfocal.training.setup.tones import looks_of


class ReviewFiles:
    def __init__(self, output: str | os.PathLike[str], overwrite: bool) -> None:
        if (path := user_path(output)).suffix.lower() not in (".csv", ".html"):
            raise BadInputError(f"Cannot write the suspect labels to {path}: name a file that ends in .csv.")
        self.paths: list[Path] = [
            path if path.suffix.lower() == end else path.with_suffix(end) for end in (".csv", ".html")
        ]
        self.table, self.page = (Output(one, "the suspect labels", overwrite) for one in self.paths)
        self.table.check()
        self.page.check()


def _are_judged(recipe: Recipe, sets: Sequence[Dataset]) -> list[bool]:
    return [task_data(recipe).shares_labels(images, sets[0]) for images in sets]


def check_reviewable(recipe: Recipe, sets: Sequence[Dataset], refusal: str | None) -> None:
    if refusal:
        raise BadInputError(f"The labels cannot be judged. {refusal}")
    if not can_be_judged(list(compress(sets, _are_judged(recipe, sets)))):
        raise BadInputError(
            f"The labels of {sets[0].origin} cannot be judged: that needs two classes or more, at most {MOST_IMAGES:,} "
            f"images, and at most {MOST_CELLS:,} images times classes."
        )


def review_labels(
    recipe: Recipe, sets: Sequence[Dataset], groups: Indices, files: ReviewFiles | None
) -> list[SuspectLabel]:
    """`groups` has a number for each image of all the sets."""
    are_judged = _are_judged(recipe, sets)
    groups, sets = groups[np.repeat(are_judged, list(map(len, sets)))], list(compress(sets, are_judged))
    tones = asdict(tones_for(looks_of(sets[0])))
    tones = recipe.data.model_dump(include=set(tones)) | autos(recipe.data, **tones)
    features, starts = portfolio_features(sets, tones, recipe.execution.device), np.cumsum([0, *map(len, sets[:-1])])
    rows = np.concatenate([start + indices for start, indices in zip(starts, features.readable, strict=True)])
    sets = [images.subset(indices) for images, indices in zip(sets, features.readable, strict=True)]
    suspects = task_data(recipe).suspects(sets, features.values, groups[rows])
    if files is not None:
        with files.table.staged() as trial:
            write_table(trial, suspect_table(labelled(sets, suspects)))
        files.page.write_text(review_page(sets, suspects, features.preprocessing))
    return labelled(sets, suspects)
