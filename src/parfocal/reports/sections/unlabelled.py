"""What the unlabelled images brought, and which of them to label next."""

from collections.abc import Sequence

from markupsafe import Markup

from parfocal.core.errors import BadInputError
from parfocal.data.splits.unlabelled import open_unlabelled
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.history import History
from parfocal.reports.html.markup import csv_link, joined, note, table, tag
from parfocal.reports.html.pictures import captioned
from parfocal.reports.metrics import metric_of
from parfocal.training.runs.pseudo_labels import PseudoLabels

_SHOWN = 18


def teacher_and_student(run: History) -> Markup:
    teaching = run.record.teaching
    assert teaching is not None
    heading, *rows = teaching.rows(metric_of(run))
    places = "; ".join(f"the {one.role} is {one.model}" for one in teaching.models if one.model)
    return joined(
        table(heading, rows),
        note(f"The student learned from the labelled images, and from the teacher's answers for {teaching.summary()}"),
        note(f"The latency is for one image in ONNX Runtime, on the CPU that trained. In the run's folder, {places}."),
    )


def label_next(context: ReportContext) -> Markup:
    context.check_wanted()
    teaching, preprocessing = context.run.record.teaching, context.run.record.preprocessing
    assert teaching is not None
    try:
        about = PseudoLabels.read(context.run.folder.pseudo_labels).about
        images = open_unlabelled(context.recipe.data, context.training_images, preprocessing.size)
    except BadInputError as error:
        raise UnavailableError(f"The unlabelled images are needed. {error}") from error
    if images.fingerprint() != about.source:
        raise UnavailableError("The unlabelled images have changed since the run.")

    def pictures(indices: Sequence[int]) -> Markup:
        return tag("div", [captioned(images, [index], preprocessing) for index in indices], class_="pictures")

    count, rows = len(teaching.label_next), [("path", "label"), *((name, "") for name in teaching.label_next)]
    link = csv_link(f"All {count:,} as a CSV file", "label-next.csv", iter(rows))
    why = "Each stands for many images that no labelled one is like. "
    other = "These were left out, as they are unlike all labelled images. If they belong, label some of their kind."
    return joined(
        [note(why, link, "."), pictures(about.shown[: min(count, _SHOWN)])] if count else None,
        [note(other), pictures(about.shown[count:])] if teaching.unknown else None,
    )
