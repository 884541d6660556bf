"""A run's metrics as people read them: named, and with their intervals."""

import re
from dataclasses import dataclass

from parfocal.core.intervals import Interval, wilson
from parfocal.reports.history import History
from parfocal.reports.statistics import over_classes, over_folds

_NAMES = {
    "mean_recall": "Mean recall",
    "map": "Mean average precision",
    "mean_f1": "Mean F1",
    "micro_f1": "Micro F1",
    "verification_accuracy": "Verification accuracy",
    "rank1": "Rank-1 identification",
    "knn_top1": "k-NN accuracy",
}
_OVER_CLASSES = ("mean_recall", "map", "mean_f1")


@dataclass(frozen=True)
class Score:
    value: float
    interval: Interval | None = None
    basis: str = ""
    """What it was measured on."""

    @property
    def range(self) -> str:
        return "" if self.interval is None else percent_range(self.interval)


def metric_name(key: str) -> str:
    """`key` may be `set/metric`."""
    data, _, metric = key.rpartition("/")
    if found := re.fullmatch(r"top(\d+)", metric):
        metric = f"Top-{found[1]} accuracy"
    elif found := re.fullmatch(r"tar_at_far_(.+)", metric):
        metric = f"TAR at FAR {found[1]}"
    return _NAMES.get(metric, metric) + (f" on {data}" if data else "")


def percent_range(interval: Interval) -> str:
    return f"{100 * interval[0]:.1f} to {interval[1]:.1%}"


def points(difference: float, digits: int = 1) -> str:
    """A difference of two shares, in percentage points."""
    return f"{100 * difference:+z.{digits}f}".replace("-", "−")


def estimates(run: History) -> dict[str, Score]:
    """Those of `model.safetensors`. The first is the run's estimate, or else the one that picked it."""
    metrics = run.record.model.metrics if run.record.model else {}
    keys = sorted(metrics, key=lambda key: key != run.metric)
    figures = {key: _estimate(run, key, metrics[key]) for key in keys if not _is_trivial(run, key)}
    if (own := run.record.estimate) is None:
        return figures
    leading = {run.metric: Score(own.value, (own.low, own.high), own.method)}
    return leading | figures | leading


def _is_trivial(run: History, key: str) -> bool:
    """Top-5 of five classes."""
    found = re.fullmatch(r"(?:.*/)?top(\d+)", key)
    return key != run.metric and found is not None and int(found[1]) >= len(run.record.classes) > 0


def _estimate(run: History, key: str, value: float) -> Score:
    assert run.record.model is not None
    data, _, metric = key.rpartition("/")
    entry = run.evaluation_of_model(data or run.validation_sets[0])
    sizes = [] if data else [figures["samples"] for figures in run.record.model.per_class.values()]
    if "pairs" in entry and metric != "rank1":
        interval = over_folds(value, entry["deviation"], entry["pairs"]) if metric == "verification_accuracy" else None
        return Score(value, interval, f"{entry['pairs']:,} pairs")
    if not (images := entry.get("samples") or (0 if run.is_multi_label else int(sum(sizes)))):
        return Score(value)
    interval, share = None, run.independence(data or run.validation_sets[0])
    if re.fullmatch(r"(knn_)?top\d+", metric):
        interval = wilson(value, images * share)
    elif sizes and metric in _OVER_CLASSES:
        interval = over_classes(value, [size * share for size in sizes])
    elif sizes and metric == "micro_f1":
        interval = wilson(value, sum(sizes) * share)
    return Score(value, interval, f"{images:,} validation images")
