"""Loss, metric, rate and throughput by step."""

import math
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from parfocal.core.metrics import Metric
from parfocal.reports.context import UnavailableError
from parfocal.reports.history import History
from parfocal.reports.html.axes import Axis
from parfocal.reports.html.charts import Line, chart
from parfocal.reports.html.markup import grid
from parfocal.reports.metrics import metric_of

STEPS = Axis("step", "count", includes=[0])
_FROM_ZERO = Axis(includes=[0])


def curves_of_one(run: History) -> Markup:
    model = run.record.model
    marks = {"the model": model.step} if model and model.chosen_by else {}
    metric = [Line("training", run.trained(run.metric)), *_validation(run, run.metric)]
    waits = [share for _, share in run.trained("data_wait") if math.isfinite(share)]
    waiting = f"Waiting for images took {sum(waits) / len(waits):.0%} of the time." if waits else None
    return _drawn(
        _loss("Loss", [Line("training", run.trained("loss")), *_validation(run, "val_loss")]),
        chart(metric_of(run).title, metric, STEPS, _axis(metric_of(run)), marks),
        chart("Learning rate", [Line("", run.trained("lr"))], STEPS, _FROM_ZERO),
        _loss("Gradient norm", [Line("", run.trained("grad_norm"))]),
        chart("Images a second", [Line("", run.trained("images_per_second"))], STEPS, _FROM_ZERO, remark=waiting),
    )


def curves_of_several(runs: Sequence[History]) -> Markup:
    def trained(figure: str) -> list[Line]:
        return [Line(run.name, run.trained(figure), colour) for colour, run in enumerate(runs)]

    def evaluated(figure: str) -> list[Line]:
        return [
            Line(run.name, run.evaluated(figure, run.validation_sets[0], run.record.model.weights), colour)
            for colour, run in enumerate(runs)
            if run.record.model and run.validation_sets
        ]

    metrics = {run.metric: metric_of(run) for run in runs}
    return _drawn(
        *(chart(f"{one.title} in validation", evaluated(key), STEPS, _axis(one)) for key, one in metrics.items()),
        _loss("Validation loss", evaluated("val_loss")),
        _loss("Training loss", trained("loss")),
        chart("Learning rate", trained("lr"), STEPS, _FROM_ZERO),
        chart("Images a second", trained("images_per_second"), STEPS, _FROM_ZERO),
    )


def _axis(metric: Metric) -> Axis:
    return Axis(kind="share" if metric.is_share else "number")


def _validation(run: History, figure: str) -> Iterator[Line]:
    scored = dict.fromkeys((entry["data"], entry["weights"]) for entry in run.evaluations)
    has_sets, has_weights = (len({both[place] for both in scored}) > 1 for place in (0, 1))
    for colour, (data, weights) in enumerate(scored, start=1):
        name = (data if has_sets else "validation") + (f", {weights}" if has_weights else "")
        yield Line(name, run.evaluated(figure, data, weights), colour)


def _loss(title: str, lines: Sequence[Line]) -> Markup | None:
    """On a logarithmic axis where a linear one would show only a spike."""
    values = [value for line in lines for _, value in line.points if math.isfinite(value)]
    is_wide = bool(values) and 0 < 100 * min(values) < max(values)
    return chart(title + ", logarithmic" * is_wide, lines, STEPS, Axis(kind="log" if is_wide else "number"))


def _drawn(*charts: Markup | None) -> Markup:
    if not any(charts):
        raise UnavailableError("Nothing was logged.")
    return grid(charts)
