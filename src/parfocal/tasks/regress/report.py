"""The sections of a regression model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
from markupsafe import Markup

from parfocal.core.metrics import Metrics
from parfocal.data.dataset import Floats
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.html.axes import Axis
from parfocal.reports.html.charts import Line, chart
from parfocal.reports.html.markup import Content, grid, joined, note, table, tag
from parfocal.reports.html.pictures import captioned
from parfocal.reports.sections.heat_maps import heat_maps
from parfocal.reports.task_report import Makers, TaskReport
from parfocal.tasks.regress.data.reader import ValuedImages, valued
from parfocal.tasks.regress.metrics import METRICS, target_table
from parfocal.tasks.regress.model import RegressorMetadata, Target

_MOST_TARGETS = 12
_MOST_DOTS = 400
_WORST = 18


class RegressReport(TaskReport):
    @property
    def metrics(self) -> Metrics:
        """The median's errors are the same for every model, and stand beside the targets."""
        return {name: replace(one, is_trivial=name.startswith("baseline_")) for name, one in super().metrics.items()}

    def sections(self, context: ReportContext) -> Makers:
        return {
            "Targets": self._targets,
            "Predicted against true": partial(_scatter, context),
            "Worst cases": partial(_worst_cases, context),
        }

    def findings(self) -> dict[str, Content]:
        metrics, text = self.run.record.model.metrics if self.run.record.model else {}, METRICS["mae"].text
        if "mae" not in metrics:
            return {}
        own, guessed = text(metrics["mae"]), text(metrics["baseline_mae"])
        answer = f"On the validation images it is off by {own} on average, and always guessing the median by {guessed}."
        return {"Is it better than a guess?": answer}

    def _targets(self) -> Markup:
        names = self.run.validation_sets
        if not (per_target := names and self.run.evaluation_of_model(names[0]).get("per_target")):
            raise UnavailableError("The run has no scores on validation data.")
        heading, *rows = target_table(per_target)
        reading = "As the run scored them, beside the scores of always guessing the median of the training values."
        return joined(note(reading), table(heading, rows))


@dataclass(frozen=True)
class _Predictions:
    images: ValuedImages
    """Those that could be read, and gave finite values."""
    values: Floats
    targets: Sequence[Target]
    provenance: Markup


def _predict(context: ReportContext) -> _Predictions:
    images, values, provenance = context.outputs("values", valued(context.validation_images))
    return _Predictions(
        images, values.double().numpy(), cast(RegressorMetadata, context.source.metadata).targets, provenance
    )


def _scatter(context: ReportContext) -> Markup:
    found, charts = context.once(_predict), []
    order = context.shuffled(len(found.images), "dots")
    for target, truth, values in zip(
        found.targets[:_MOST_TARGETS], found.images.values.T, found.values.T, strict=False
    ):
        if len(known := order[~np.isnan(truth[order])]):
            shown, ends = known[:_MOST_DOTS], (float(truth[known].min()), float(truth[known].max()))
            dots = Line("predicted", list(zip(truth[shown].tolist(), values[shown].tolist(), strict=True)), 0, "dots")
            ideal = Line("exact", [(end, end) for end in ends], -1, "dashed", is_guide=True)
            remark = f"{len(shown):,} of {len(known):,} images, drawn at random." if len(shown) < len(known) else None
            title = f"{target.name} in {target.unit}" if target.unit else target.name
            charts.append(chart(title, [ideal, dots], Axis("true value"), Axis(), remark=remark))
    return joined(found.provenance, grid(charts))


def _worst_cases(context: ReportContext) -> Markup:
    found, text, figures = context.once(_predict), METRICS["mae"].text, []
    errors = np.nan_to_num(np.abs(found.values - found.images.values) / [target.spread for target in found.targets])
    shown = np.argsort(-errors.max(1), kind="stable")[:_WORST].tolist()
    for index in shown:
        worst = int(errors[index].argmax())
        name = f"{found.targets[worst].name}: " * (len(found.targets) > 1)
        caption = (
            tag("span", f"{name}predicted {text(found.values[index, worst], 2)}", class_="bad"),
            tag("span", f"labelled {text(found.images.values[index, worst], 2)}"),
        )
        figures.append(captioned(found.images, [index], context.source.metadata.preprocessing, caption))
    reading = note(f"The {len(figures)} largest errors. Wrong values tend to turn up here.")
    return joined(
        found.provenance, reading, tag("div", figures, class_="pictures"), heat_maps(context, found.images, shown)
    )
