"""The sections of a classifier that gives an image any number of labels. A score above one half is a label."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from markupsafe import Markup

from parfocal.core.errors import some_of
from parfocal.data.dataset import Dataset, Floats
from parfocal.reports.context import ReportContext
from parfocal.reports.html.markup import joined, note, table, tag
from parfocal.reports.html.pictures import captioned
from parfocal.reports.sections.heat_maps import heat_maps
from parfocal.tasks.classify.report.calibration import calibration_charts
from parfocal.tasks.classify.report.single_label import MOST_MISTAKES

_MOST_SWAPS = 15
_MOST_OF_ONE_IMAGE = 10


@dataclass(frozen=True)
class _Labelling:
    images: Dataset
    """Those that could be read, and gave finite logits."""
    scores: Floats
    truth: npt.NDArray[np.bool_]
    """Both (images, classes)."""
    provenance: Markup


def confusion(context: ReportContext) -> Markup:
    """A matrix needs one label per image. Here a confusion is a missed label beside a false one."""
    found, swaps = context.once(_label), Counter[tuple[int, int]]()
    for scores, truth in zip(found.scores, found.truth, strict=True):
        ranked = np.argsort(-scores, kind="stable")
        false = ranked[((scores > 0.5) & ~truth)[ranked]][:_MOST_OF_ONE_IMAGE].tolist()
        swaps.update((missed, other) for missed in np.flatnonzero(truth & (scores <= 0.5)).tolist() for other in false)
    classes, sizes = found.images.classes, found.truth.sum(0)
    rows = [
        (f"{classes[missed]} → {classes[other]}", f"{count:,} of {sizes[missed]:,}")
        for (missed, other), count in swaps.most_common(_MOST_SWAPS)
    ]
    if not rows:
        return joined(found.provenance, note("No image has both a missed label and a false one."))
    reading = note("An image can have several labels, so these are the false labels that come with a missed one.")
    return joined(found.provenance, reading, table(("Missed → given instead", "Images"), rows))


def calibration(context: ReportContext) -> Markup:
    found = context.once(_label)
    charts = calibration_charts(found.scores.ravel(), found.truth.ravel(), ("present", "absent"))
    return joined(found.provenance, note("Every class of every image counts once."), charts)


def mistakes(context: ReportContext) -> Markup:
    found = context.once(_label)
    errors, classes = np.abs(found.scores - found.truth), found.images.classes
    wrong = np.flatnonzero(((found.scores > 0.5) != found.truth).any(1))
    if not len(wrong):
        return joined(found.provenance, note("The model gets all of them right."))
    figures, shown = [], wrong[np.argsort(-errors[wrong].max(1), kind="stable")][:MOST_MISTAKES].tolist()
    for index in shown:
        worst = int(errors[index].argmax())
        labels = [classes[label] for label in np.flatnonzero(found.truth[index]).tolist()]
        verdict = (
            f"{found.scores[index, worst]:.1%} {classes[worst]}, {'missed' if found.truth[index, worst] else 'false'}"
        )
        caption = tag("span", verdict, class_="bad"), tag("span", f"labelled {some_of(labels, 3) or 'nothing'}")
        figures.append(captioned(found.images, [index], context.source.metadata.preprocessing, caption))
    reading = note(f"Of {len(wrong):,} images with a missed or false label, the {len(figures)} with the worst one.")
    return joined(
        found.provenance, reading, tag("div", figures, class_="pictures"), heat_maps(context, found.images, shown)
    )


def _label(context: ReportContext) -> _Labelling:
    images, logits, provenance = context.outputs("logits", context.validation_images)
    return _Labelling(
        images, logits.double().sigmoid().numpy(), images.all_labels().flags(len(images.classes)), provenance
    )
