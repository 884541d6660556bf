"""The top of a report: how the run ended, and how good its model is."""

import math
from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from parfocal.core.errors import some_of
from parfocal.data.splits.assignment import VAL
from parfocal.reports.history import History
from parfocal.reports.html.markup import joined, note, table, tile, tiles, warning
from parfocal.reports.metrics import estimates, metric_of, range_text
from parfocal.reports.sections.findings import findings
from parfocal.reports.task_report import report_of
from parfocal.training.runs.search_record import SearchRecord
from parfocal.training.runs.teaching_record import ALONE

_ENDINGS = {
    "running": "The run had not ended when this was written: it was still training, or was killed.",
    "interrupted": "The run was interrupted. It can go on with --resume.",
    "stopped": "The run stopped at train.stop_at. It can go on with --resume.",
    "failed": "The run failed. This is what it had stored by then.",
}
_WEIGHTS = {"raw": "trained", "ema": "averaged", "teacher": "teacher's", ALONE: "untaught student's"}


def subtitle(run: History) -> str:
    record, (height, width) = run.record, run.record.preprocessing.size
    parts = [
        f"{run.recipe.model.name} {report_of(run).title}",
        f"{len(record.classes):,} classes" if record.classes else "",
        f"{height}×{width} pixels",
        "trained with quantization" if run.recipe.quantization else "",
        progress(run),
    ]
    return " · ".join(filter(None, parts))


def progress(run: History) -> str:
    """The log may be ahead of the record."""
    record = run.record
    done = max([record.steps, *(entry["step"] for entry in run.steps[-1:])])
    if not record.total_steps:
        return "no training steps"
    return f"{done:,} steps" if done == record.total_steps else f"{done:,} of {record.total_steps:,} steps"


def throughput(run: History) -> float | None:
    """The median, as the first steps are slow."""
    rates = [rate for _, rate in run.trained("images_per_second") if math.isfinite(rate)]
    return float(np.median(rates)) if rates else None


def overview(run: History) -> Markup:
    return joined(_warnings(run), tiles(_metric_tiles(run)), findings(run), note(_about_model(run)))


def facts(run: History) -> Markup:
    """What it was trained on, and with."""
    record, environment, start = run.record, run.record.environment, run.recipe.model.pretrained
    hardware, git, rate = environment.get("hardware", {}), environment.get("git"), throughput(run)
    rows = {
        "Starting weights": "none" if start is False else "the network's own" if start is True else start,
        "Images": ", ".join(f"{split.samples:,} in {key}" for key, split in record.data.items()),
        "Throughput": rate and f"{rate:,.1f} images a second (the median)",
        "Hardware": ", ".join(f"{key}: {value}" for key, value in hardware.items()),
        "Software": ", ".join(f"{name} {version}" for name, version in environment.get("packages", {}).items()),
        "Git commit": git and git["commit"] + (", with uncommitted changes" if git["dirty"] else ""),
    }
    return table((), [(name, str(value)) for name, value in rows.items() if value], "text")


def choice(search: SearchRecord) -> Markup:
    heading, *rows = search.rows()
    method = (
        "Each score is that of a linear head on frozen features, cross-validated on a sample of the training images."
    )
    rule = "A dearer network must win by more than the noise, and by more than fine-tuning would add to a cheaper one."
    return joined(table(heading, rows, "text"), note(f"{method} {rule}"))


def _warnings(run: History) -> Iterator[Markup]:
    record = run.record
    if record.status in _ENDINGS:
        yield warning(_ENDINGS[record.status])
    if record.no_estimate and record.model and record.model.metrics:
        yield warning(f"These scores are no estimate for new data: {record.no_estimate}.")
    if skipped := sum(count for _, count in run.trained("skipped_updates") if math.isfinite(count)):
        yield warning(f"Steps that were not finite, and were skipped: {skipped:,.0f}.")
    if record.skipped:
        yield warning(f"Images that could not be read ({len(record.skipped):,}): {some_of(record.skipped)}.")


def _metric_tiles(run: History) -> Iterator[Markup]:
    scores, record, metric = estimates(run), run.record, metric_of(run)
    if (main := scores.pop(run.metric, None)) is not None:
        name = metric.title + (" to expect on new images" if record.estimate else "")
        interval = main.interval and f"95% confidence interval: {range_text(main.interval, metric)}"
        yield tile(name, metric.text(main.value), interval, main.basis, is_main=True)
    if (test := record.current_test) is not None and run.metric in test.metrics:
        own = test.measurement
        details = (range_text(own.interval, metric), f"{own.samples:,} images, scored once") if own else ()
        yield tile(f"{metric.title} on the test split", metric.text(test.metrics[run.metric]), *details)
    if record.estimate and record.model and run.metric in record.model.metrics:
        before = [entry["metrics"].get(run.metric) for entry in run.evaluations[:1] if entry["step"] == 0]
        at_start = (f"{metric.text(value)} before training" for value in before if value and record.model.step)
        images = f"{record.data[VAL + run.validation_sets[0]].samples:,} images"
        yield tile(f"{metric.title} on validation", metric.text(record.model.metrics[run.metric]), images, *at_start)
    for key, one in scores.items():
        other = metric_of(run, key)
        yield tile(other.title, other.text(one.value), range_text(one.interval, other), "on validation")


def _about_model(run: History) -> str:
    if (model := run.record.model) is None:
        return "The run has no model."
    if not model.step:
        return "The training steps brought no gain, so the model is that from before them." * bool(run.record.steps)
    weights = f"The model has the {_WEIGHTS.get(model.weights, model.weights)} weights of step {model.step:,}"
    if model.chosen_by is None:
        return f"{weights}. The run has no validation data, so nothing picked them."
    if (count := sum(entry["data"] == run.validation_sets[0] for entry in run.evaluations)) < 2:
        return f"{weights}."
    return f"{weights}, the best of {count:,} evaluations, which flatters its scores on the validation images."
