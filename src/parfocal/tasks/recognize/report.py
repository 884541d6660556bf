"""The sections of a recognition model."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import numpy.typing as npt
from markupsafe import Markup

from parfocal.core.intervals import Interval, student, wilson
from parfocal.data.dataset import Dataset, Floats, Indices
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import unit_embeddings
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.history import History
from parfocal.reports.html.axes import Axis
from parfocal.reports.html.charts import Line, chart, histogram
from parfocal.reports.html.markup import card, grid, joined, note, table, tag
from parfocal.reports.html.pictures import captioned
from parfocal.reports.task_report import Makers, Score, TaskReport
from parfocal.tasks.recognize.data.pairs import PairedImages
from parfocal.tasks.recognize.verification import FOLDS

_PAIRS_SHOWN = 8
_BINS = 40
_RATES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True)
class _Pairs:
    images: Dataset
    pairs: Indices
    same: npt.NDArray[np.bool_]
    cosines: Floats
    provenance: Markup


class RecognizeReport(TaskReport):
    def sections(self, context: ReportContext) -> Makers:
        return {
            "ROC": partial(roc, self.run),
            "Score distributions": partial(scores, context),
            "Hardest pairs": partial(hardest_pairs, context),
        }

    def score(self, data: str, name: str, value: float) -> Score:
        entry = self.run.evaluation_of_model(data)
        if "pairs" not in entry or name == "rank1":
            return replace(super().score(data, name, value), interval=None)
        interval = over_folds(value, entry["deviation"], entry["pairs"]) if name == "verification_accuracy" else None
        return Score(value, interval, f"{entry['pairs']:,} pairs")


def over_folds(mean: float, deviation: float, pairs: int) -> Interval:
    """Student's, from the folds' standard deviation. Folds can agree by chance, so never narrower than Wilson's."""
    reach = student(FOLDS - 1) * deviation / math.sqrt(FOLDS - 1) if pairs >= FOLDS else 0.0
    low, high = wilson(mean, pairs)
    return max(0.0, min(low, mean - reach)), min(1.0, max(high, mean + reach))


def roc(run: History) -> Markup:
    curves = {name: found for name in run.validation_sets if (found := run.evaluation_of_model(name).get("roc"))}
    if not curves:
        raise UnavailableError("The run has no scored pairs.")
    lines = [
        Line(name, [*(point for point in zip(one["far"], one["tar"], strict=True) if point[0]), (1, 1)], colour)
        for colour, (name, one) in enumerate(curves.items())
    ]
    first = next(iter(curves.values()))
    places = sorted({int(np.searchsorted(first["far"], rate, "right")) - 1 for rate in _RATES})
    rows = [
        (f"{first['cosine'][place]:.3f}", f"{first['far'][place]:.3%}", f"{first['tar'][place]:.1%}")
        for place in places
    ]
    return joined(
        note("From all the pairs, as the run scored them."),
        grid(
            chart("True accept rate", lines, Axis("false accept rate", "log"), Axis(kind="share")),
            card(
                f"Thresholds to choose from, on {next(iter(curves))}",
                table(("Accept above a cosine of", "False accepts", "True accepts"), rows),
            ),
        ),
    )


def scores(context: ReportContext) -> Markup:
    found, threshold = context.once(_compare), _threshold(context)
    edges = np.histogram_bin_edges(found.cosines, _BINS).tolist()
    kinds = {"One identity": found.cosines[found.same], "Two identities": found.cosines[~found.same]}
    lines = [histogram(kind, values.tolist(), edges, colour) for colour, (kind, values) in enumerate(kinds.items())]
    rows = [
        (kind, f"{len(values):,}", f"{np.median(values):.3f}", f"{(values > threshold).mean():.1%}")
        for kind, values in kinds.items()
        if len(values)
    ]
    return joined(
        found.provenance,
        grid(
            chart("Share of the pairs", lines, Axis("cosine"), Axis(kind="share"), {"threshold": threshold}),
            card(f"At the model's threshold of {threshold:.3f}", table(("", "Pairs", "Median", "Accepted"), rows)),
        ),
    )


def hardest_pairs(context: ReportContext) -> Markup:
    found, threshold = context.once(_compare), _threshold(context)
    rising, parts = np.argsort(found.cosines, kind="stable"), []
    for title, places in (
        ("One identity, least alike", rising[found.same[rising]]),
        ("Two identities, most alike", rising[~found.same[rising]][::-1]),
    ):
        figures = []
        for place in places[:_PAIRS_SHOWN]:
            is_accepted = found.cosines[place] > threshold
            verdict = f"cosine {found.cosines[place]:.3f}, {'accepted' if is_accepted else 'rejected'}"
            caption = tag("span", verdict, class_="good" if is_accepted == found.same[place] else "bad")
            pair = found.pairs[place].tolist()
            figures.append(captioned(found.images, pair, context.source.metadata.preprocessing, caption))
        parts += [tag("h3", title), tag("div", figures, class_="pictures pairs")]
    return joined(found.provenance, parts)


def images_of_pairs(pairs: Indices, most: int) -> Indices:
    """The first `most` different images of these pairs, sorted."""
    images, first_seen = np.unique(pairs, return_index=True)
    return np.sort(images[np.argsort(first_seen)][:most])


def _compare(context: ReportContext) -> _Pairs:
    images = context.validation_images
    assert isinstance(images, PairedImages)
    chosen = images_of_pairs(images.pairs[context.shuffled(len(images.pairs), "pairs")], context.most_images)
    runner, flip_test = context.runner("embeddings"), evaluator_of(context.source).flip_test
    places, embeddings = unit_embeddings(runner, images.subset(chosen), "reporting", flip_test=flip_test)
    is_finite = embeddings.isfinite().all(1)
    usable, vectors = chosen[places[is_finite].numpy()], embeddings[is_finite].double().numpy()
    if not (is_whole := np.isin(images.pairs, usable).all(1)).any():
        raise UnavailableError("No pair has two images within --images that can be read and give finite embeddings.")
    first, second = np.searchsorted(usable, images.pairs[is_whole]).T
    taken = int(np.isin(images.pairs, chosen).all(1).sum())
    provenance = context.provenance(taken, len(images.pairs), "validation pairs", taken - len(first))
    cosines = np.einsum("ij,ij->i", vectors[first], vectors[second])
    return _Pairs(images, images.pairs[is_whole], images.same[is_whole], cosines, provenance)


def _threshold(context: ReportContext) -> float:
    recognition = context.source.metadata.recognition
    assert recognition is not None and recognition.threshold is not None  # noqa: PT018
    return recognition.threshold
