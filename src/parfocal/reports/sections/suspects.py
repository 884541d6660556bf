"""The labels that look wrong, for a person to review."""

from collections.abc import Sequence

from markupsafe import Markup

from parfocal.data.audit.wrong_labels import Suspect, labelled, located, suspect_table
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import TRAIN
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.html.markup import csv_link, joined, note, tag
from parfocal.reports.html.page import page
from parfocal.reports.html.pictures import captioned

_IN_A_REPORT, _IN_A_REVIEW = 18, 600


def suspects_of_run(context: ReportContext) -> Markup:
    context.check_wanted()
    record, images = context.run.record, context.training_images
    if images.fingerprint() != record.data[TRAIN].fingerprint:
        raise UnavailableError("The training images have changed since the run.")
    closer = note(
        "By the features that the head was first fitted on. ", tag("code", "parfocal check --labels"), " looks closer."
    )
    return joined(_suspects([images], record.suspects or [], record.preprocessing, _IN_A_REPORT), closer)


def review_page(sets: Sequence[Dataset], suspects: Sequence[Suspect], preprocessing: Preprocessing) -> str:
    return page("Suspect labels", sets[0].origin, _suspects(sets, suspects, preprocessing, _IN_A_REVIEW), [])


def _suspects(sets: Sequence[Dataset], suspects: Sequence[Suspect], preprocessing: Preprocessing, most: int) -> Markup:
    if not suspects:
        return note("The other images speak against no label.")
    figures, labels = [], labelled(sets, suspects)
    for suspect, one in zip(suspects[:most], labels, strict=False):
        images, index = located(sets, suspect.index)
        caption = (
            tag("span", f"labelled {one.label}", class_="bad"),
            tag("span", f"may be {one.suggested} ({one.score:.2f})"),
        )
        figures.append(captioned(images, [index], preprocessing, caption))
    reading = f"The {len(figures):,} that the other images speak against most. Hard images turn up here too. "
    link = csv_link(f"All {len(suspects):,} as a CSV file", "suspect-labels.csv", suspect_table(labels))
    return joined(note(reading, link, "."), tag("div", figures, class_="pictures"))
