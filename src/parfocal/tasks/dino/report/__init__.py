"""The sections of a DINO backbone."""

from functools import partial
from typing import cast

import torch
from markupsafe import Markup
from torch.nn import functional

from parfocal.config.sections.fields import decided
from parfocal.data.batches import EvaluationBatches, Transform
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.prediction.heat_maps import overlay
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.history import History
from parfocal.reports.html.axes import Axis
from parfocal.reports.html.charts import Line, chart
from parfocal.reports.html.markup import grid, joined, note, warning
from parfocal.reports.html.pictures import as_picture, cell, evaluation_view, inline, sheet
from parfocal.reports.sections.curves import STEPS
from parfocal.reports.task_report import Makers, TaskReport
from parfocal.tasks.dino.collapse import CollapseWatch
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.data.multi_crop import MultiCrop
from parfocal.tasks.dino.report.attention import class_attention

_QUERIES, _NEIGHBOURS = 6, 7
_ATTENDED, _MOST_HEADS = 4, 6
_LAST_READINGS = 3
_SIGNALS = {
    "teacher_entropy": ("Entropy of the teacher", "Near 1, every prototype gets the same chance."),
    "top_prototype": ("Share of the commonest prototype", "Near 1, every image gets the same answer."),
    "feature_spread": ("Spread of the features", "Near 0, all images look alike to the teacher."),
}


class DinoReport(TaskReport):
    def sections(self, context: ReportContext) -> Makers:
        return {
            "Collapse signals": partial(collapse_signals, self.run),
            "Attention maps": partial(attention_maps, context),
            "Nearest neighbours": partial(nearest_neighbours, context),
        }

    def caption(self, images: Dataset, index: int) -> str:
        return ""

    @property
    def augmentation(self) -> str:
        return "its crops, the local ones to scale."

    def transform(self, preprocessing: Preprocessing) -> Transform:
        recipe = cast(DinoRecipe, self.run.recipe)
        local = decided(recipe.dino.views.local_size)
        size = (local, local) if isinstance(local, int) else local
        return MultiCrop(recipe.dino.views, recipe.augment, preprocessing, size, recipe.data.scaled_decode)


def collapse_signals(run: History) -> Markup:
    charts = [
        chart(title, [Line("", run.trained(figure))], STEPS, Axis(includes=[0, 1]), remark=remark)
        for figure, (title, remark) in _SIGNALS.items()
    ]
    if not any(charts):
        raise UnavailableError("Nothing was logged.")
    watch, whole = CollapseWatch(0), [one for one in run.steps if all(one.get(key) is not None for key in _SIGNALS)]
    signs = [sign for entry in whole[-_LAST_READINGS:] for sign in watch.warnings(entry["step"], entry)]
    return joined(
        note("A healthy run looks collapsed for its first few hundred steps, and then leaves the extremes."),
        [warning(f"At its last readings, {sign}") for sign in signs],
        grid(charts),
    )


def attention_maps(context: ReportContext) -> Markup:
    sample, preprocessing = context.bounded(_images(context)), context.source.metadata.preprocessing
    images = sample.subset(context.shuffled(len(sample), "shown")[:_ATTENDED])
    if not len(batch := EvaluationBatches(images, preprocessing, range(len(images)), _ATTENDED)[0]):
        raise UnavailableError(f"The images of {images.origin} cannot be read.")
    inputs = Normalizer(preprocessing)(batch.images[0].to(context.process_group.device))
    maps, rows = class_attention(context.network.network, inputs), []
    for index, pixels, heads in zip(batch.indices.tolist(), batch.images[0], maps, strict=True):
        picture = as_picture(pixels, preprocessing)
        named = {"mean": heads.mean(0)} | {f"head {n}": one for n, one in enumerate(heads[:_MOST_HEADS], start=1)}
        heats = {name: (weights / weights.max()).nan_to_num().numpy() for name, weights in named.items()}
        shown = [cell(inline(overlay(picture, heat), name), name) for name, heat in heats.items()]
        rows.append([cell(inline(picture, images.name(index))), *shown])
    reading = "Where the class token looks in the last block: the mean of all heads, then single ones."
    return joined(note(f"{reading} Each map is brightest at its own largest weight."), sheet(rows))


def nearest_neighbours(context: ReportContext) -> Markup:
    what = "validation images" if context.run.validation_sets else "training images"
    images, features, provenance = context.outputs("embeddings", _images(context), what)
    features, preprocessing = functional.normalize(features), context.source.metadata.preprocessing
    is_labelled = len(images.classes) > 1
    if len(images) < 2:
        raise UnavailableError("Fewer than two images can be read and give finite features.")

    def shown(index: int, caption: str, kind: str | None = None) -> Markup:
        return cell(inline(evaluation_view(images, index, preprocessing), images.name(index)), caption, kind)

    names, rows = [images.classes[label] * is_labelled for label in images.labels], []
    for query in context.shuffled(len(images), "queries")[:_QUERIES].tolist():
        cosines = (features @ features[query]).index_fill(0, torch.tensor(query), -torch.inf)
        rows.append([shown(query, names[query])])
        for place in cosines.topk(min(_NEIGHBOURS, len(images) - 1)).indices.tolist():
            kind = ("good" if names[place] == names[query] else "bad") if is_labelled else None
            rows[-1].append(shown(place, f"{cosines[place]:.2f} {names[place]}".strip(), kind))
    return joined(
        provenance,
        note("On the left an image drawn at random, then the nearest of the others, with their cosines."),
        sheet(rows),
    )


def _images(context: ReportContext) -> Dataset:
    context.check_wanted()
    return context.validation_images if context.run.validation_sets else context.training_images
