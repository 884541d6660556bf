"""What the model looked at in its worst mistakes."""

from collections.abc import Sequence

from markupsafe import Markup

from parfocal.data.dataset import Dataset
from parfocal.data.decode.pixels import as_image
from parfocal.inference.loaded_model import load_model
from parfocal.prediction.heat_maps import REPORTED_LEVELS, REPORTED_MAPS, overlay
from parfocal.reports.context import ReportContext
from parfocal.reports.html.markup import joined, note, tag
from parfocal.reports.html.pictures import inline


def heat_maps(context: ReportContext, images: Dataset, worst: Sequence[int]) -> Markup:
    model, figures = load_model(context.source, context.process_group, context.network), []
    steps, explainer = model.metadata.preprocessing, model.explainer(model.predictor())
    for index in worst[:REPORTED_MAPS]:
        with images.open(index) as image:
            picture = as_image(pixels := steps.fitted(image))
        heated = overlay(picture, explainer.heat(steps.ordered(pixels), REPORTED_LEVELS))
        figures.append(tag("figure", tag("div", inline(picture, images.name(index)), inline(heated, "its heat map"))))
    reading = note("What it looked at in the first of them: the brighter a part, the more the answer rests on it.")
    return joined(reading, tag("div", figures, class_="pictures pairs"))
