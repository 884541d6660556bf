"""The sections of a classifier."""

from dataclasses import dataclass

import numpy as np
import torch
from markupsafe import Markup

from parfocal.core.intervals import wilson
from parfocal.data.dataset import Dataset, Floats, Indices
from parfocal.reports.context import NO_OUTPUTS, ReportContext, UnavailableError
from parfocal.reports.history import History
from parfocal.reports.html.markup import bar, joined, long_table, note, tag
from parfocal.reports.html.pictures import captioned
from parfocal.reports.metrics import range_text
from parfocal.reports.sections.heat_maps import heat_maps
from parfocal.tasks.classify.report.calibration import calibration_charts
from parfocal.tasks.classify.report.confusion import confusion_matrix

MOST_MISTAKES = 18
_MOST_CLASSES = 2000
_NAMED, _FEW = 3, 20
_FIGURES = {"average_precision": "Average precision", "recall": "Recall", "precision": "Precision", "f1": "F1"}


@dataclass(frozen=True)
class _Predictions:
    images: Dataset
    indices: Indices
    """Of those that could be read, and gave finite logits."""
    predicted: Indices
    scores: Floats
    margins: Floats
    """The predicted class's logit less the true one's. It ranks mistakes whose scores have saturated."""
    provenance: Markup

    @property
    def labels(self) -> Indices:
        return self.images.labels[self.indices]


def _class_figures(run: History) -> tuple[dict[str, dict[str, float]], str]:
    """And what they are of. A hold-out with a few images of each class says less than the cross-validated head."""
    model, crossed = run.record.model, run.record.head_per_class
    own = model.per_class if model else {}
    if (
        model is None
        or not crossed
        or (model.step and sum(one["samples"] for one in own.values()) >= _FEW * len(crossed))
    ):
        return own, "on the validation images"
    return crossed, "by cross-validation on all labelled images" + ", before the training steps" * bool(model.step)


def weakest_classes(run: History) -> str:
    classes, source = _class_figures(run)
    if not classes:
        return ""
    weakest = sorted(classes.items(), key=lambda entry: entry[1]["recall"])[:_NAMED]
    found = [
        f"{round((1 - one['recall']) * one['samples']):,} of {one['samples']:,.0f} images of {name!r}"
        for name, one in weakest
        if one["recall"] < 1
    ]
    return (
        f"The model misses {', '.join(found)} ({source})." if found else f"No image of any class is missed ({source})."
    )


def per_class(run: History) -> Markup:
    classes, source = _class_figures(run)
    if not classes:
        raise UnavailableError("The run has no validation data." if run.record.model else "The run has no model.")
    main, *others = (figure for figure in _FIGURES if figure in next(iter(classes.values())))
    rows = []
    for name, one in sorted(classes.items(), key=lambda entry: entry[1][main])[:_MOST_CLASSES]:
        interval = wilson(one[main], one["samples"])
        estimate = f"{one[main]:.1%}", bar(one[main], interval), range_text(interval)
        rows.append((name, f"{one['samples']:,.0f}", *estimate, *(f"{one[figure]:.1%}" for figure in others)))
    heading = ("Class", "Images", _FIGURES[main], "", "95% interval", *(_FIGURES[figure] for figure in others))
    cut = f" These are {len(rows):,} of {len(classes):,}; run.json has all." if len(rows) < len(classes) else ""
    terms = "Recall is how many of a class's images the model finds, and precision how many of its finds are right."
    return joined(note(f"The weakest first, {source}.{cut} {terms}"), long_table(heading, rows, "classes"))


def confusion(context: ReportContext) -> Markup:
    found = context.once(_predict)
    return joined(found.provenance, confusion_matrix(found.labels, found.predicted, found.images.classes))


def calibration(context: ReportContext) -> Markup:
    found = context.once(_predict)
    return joined(
        found.provenance, calibration_charts(found.scores, found.predicted == found.labels, ("right", "wrong"))
    )


def mistakes(context: ReportContext) -> Markup:
    found = context.once(_predict)
    wrong, classes = np.flatnonzero(found.predicted != found.labels), found.images.classes
    if not len(wrong):
        return joined(found.provenance, note("The model gets all of them right."))
    worst = wrong[np.lexsort((-found.margins[wrong], -found.scores[wrong]))][:MOST_MISTAKES]
    figures = [
        captioned(
            found.images,
            [int(found.indices[place])],
            context.source.metadata.preprocessing,
            tag("span", f"{found.scores[place]:.1%} {classes[found.predicted[place]]}", class_="bad"),
            tag("span", f"labelled {classes[found.labels[place]]}"),
        )
        for place in worst
    ]
    return joined(
        found.provenance,
        note(f"The {len(figures)} most confident of {len(wrong):,} mistakes. Wrong labels tend to turn up here."),
        tag("div", figures, class_="pictures"),
        heat_maps(context, found.images, found.indices[worst].tolist()),
    )


def _predict(context: ReportContext) -> _Predictions:
    images, parts = context.bounded(context.validation_images), []
    for logits, batch in context.runner("logits").outputs(images, "reporting"):
        logits = logits.double()
        scores = logits.softmax(1) if context.source.metadata.activation == "softmax" else logits.sigmoid()
        rows, predicted = torch.arange(len(batch)), logits.argmax(1)
        columns = (
            batch.indices,
            predicted,
            scores[rows, predicted],
            logits[rows, predicted] - logits[rows, batch.labels],
        )
        parts.append([column[logits.isfinite().all(1)].numpy() for column in columns])
    if not (used := sum(len(part[0]) for part in parts)):
        raise UnavailableError(NO_OUTPUTS)
    indices, classes, confidences, margins = map(np.concatenate, zip(*parts, strict=True))
    provenance = context.provenance(len(images), len(context.validation_images), unusable=len(images) - used)
    return _Predictions(images, indices, classes, confidences, margins, provenance)
