"""A run's metrics as people read them: named, and with their intervals."""

from parfocal.core.intervals import Interval
from parfocal.core.metrics import Metric, metric_named
from parfocal.reports.history import History
from parfocal.reports.task_report import Score, report_of


def metric_of(run: History, key: str | None = None) -> Metric:
    """By default the one that picked the run's model."""
    return metric_named(report_of(run).metrics, key or run.metric)


def range_text(interval: Interval | None, metric: Metric | None = None) -> str:
    """By default of a share."""
    text = (metric or Metric("")).text
    return "" if interval is None else f"{text(interval[0]).removesuffix('%')} to {text(interval[1])}"


def estimates(run: History) -> dict[str, Score]:
    """Those of `model.safetensors`. The first is the run's estimate, or else the one that picked it."""
    values, scores = run.record.model.metrics if run.record.model else {}, {}
    for key in sorted(values, key=lambda key: key != run.metric):
        data, _, name = key.rpartition("/")
        if key == run.metric or not metric_of(run, key).is_trivial:
            scores[key] = report_of(run).score(data or run.validation_sets[0], name, values[key])
    if (own := run.record.estimate) is None:
        return scores
    leading = {run.metric: Score(own.value, (own.low, own.high), own.method)}
    return leading | scores | leading
