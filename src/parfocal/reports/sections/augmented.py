"""A sheet of training images, each augmented several times."""

from itertools import islice

import numpy as np
from markupsafe import Markup

from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.html.markup import joined, note
from parfocal.reports.html.pictures import as_picture, cell, evaluation_view, inline, sheet
from parfocal.reports.task_report import report_of

_ROWS, _DRAWS = 4, 7
_MOST_TRIES = 100


def augmented_samples(context: ReportContext) -> Markup:
    context.check_wanted("augment.custom")
    images, own, preprocessing = context.training_images, report_of(context.run), context.run.record.preprocessing
    candidates = context.shuffled(len(images), "augmented")[:_MOST_TRIES].tolist()
    readable = ((index, view) for index in candidates if (view := evaluation_view(images, index, preprocessing)))
    if not (plain := dict(islice(readable, _ROWS))):
        raise UnavailableError(f"The images of {images.origin} cannot be read.")
    columns = list(islice(own.draws(images.subset(np.array(list(plain))), preprocessing), _DRAWS))
    widest, rows = max(column.shape[3] for column in columns), []
    for row, (index, view) in enumerate(plain.items()):
        rows.append([cell(inline(view, images.name(index)), own.caption(images, index))])
        for column in columns:
            scale = f"--scale:{column.shape[3] / widest:.0%}"
            rows[-1].append(cell(inline(as_picture(column[row], preprocessing), "augmented", style=scale)))
    return joined(
        note(f"On the left a training image as evaluation would see it, then {own.augmentation}"), sheet(rows)
    )
