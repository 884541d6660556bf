"""Several runs side by side, from what they stored."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from markupsafe import Markup

from parfocal.core.errors import BadInputError
from parfocal.core.intervals import of_difference
from parfocal.core.metrics import Metric
from parfocal.data.splits.assignment import VAL
from parfocal.reports.history import History
from parfocal.reports.html.markup import Content, bar, joined, note, swatch, table, tag, warning
from parfocal.reports.metrics import estimates, metric_of, range_text
from parfocal.reports.sections.overview import progress, throughput
from parfocal.reports.sections.quantization import file_size, findings_of, read_findings
from parfocal.reports.task_report import Score


def named_apart(runs: Sequence[History]) -> list[History]:
    """By their paths from the folder that holds them all, where their own names are not enough."""
    if len({run.name for run in runs}) == len(runs):
        return list(runs)
    paths = [run.folder.path.resolve() for run in runs]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [replace(run, name=path.relative_to(root).as_posix()) for run, path in zip(runs, paths, strict=True)]


def results(runs: Sequence[History]) -> Markup:
    """One table for each metric that picked some run's model."""
    scores = [estimates(run) for run in runs]
    metrics = dict.fromkeys(run.metric for run, own in zip(runs, scores, strict=True) if own)
    if not metrics:
        return note("None of the runs has validation scores.")
    return joined(
        [_by_metric(metric, runs, scores) for metric in metrics],
        note(
            "The intervals are at 95%, and cover the choice of validation images, not that of the seed. "
            "A difference whose interval includes 0 may be chance."
        ),
    )


def all_figures(runs: Sequence[History]) -> Markup:
    scores = [estimates(run) for run in runs]
    metrics = {key: metric_of(run, key) for run, own in zip(runs, scores, strict=True) for key in own}
    rows = [
        ["Network", *(run.recipe.model.name for run in runs)],
        ["Status", *(run.record.status for run in runs)],
        ["Length", *map(progress, runs)],
        ["Model from step", *(f"{run.record.model.step:,}" if run.record.model else "" for run in runs)],
        *(
            [metric.title, *(metric.text(own[key].value, 2) if key in own else "" for own in scores)]
            for key, metric in metrics.items()
        ),
        ["Images a second", *(f"{rate:,.1f}" if (rate := throughput(run)) else "" for run in runs)],
        ["Device", *(str(run.record.environment.get("hardware", {}).get("device", "")) for run in runs)],
    ]
    return table(["", *([swatch(colour), run.name] for colour, run in enumerate(runs))], rows)


def quantized_files(runs: Sequence[History]) -> Markup:
    rows = []
    for colour, run in enumerate(runs):
        for path in findings_of(run):
            with suppress(BadInputError):  # the run's own report says what is wrong with it
                found, key, text = read_findings(path), run.metric, metric_of(run).text
                change = f"{text(found.float[key], 2)} → {text(found.quantized[key], 2)}" if key in found.float else ""
                costs = file_size(found.size["quantized"]), f"{found.latency['quantized']:,.2f} ms"
                name = [swatch(colour), f"{run.name}/{found.path}"]
                rows.append([name, found.profile, change, f"{found.agreement:.1%}", *costs])
    return table(("File", "Profile", "Float → quantized", "Agreement", "Size", "Latency"), rows)


def _by_metric(key: str, runs: Sequence[History], scores: Sequence[dict[str, Score]]) -> Iterator[Markup]:
    having = [(colour, runs[colour], own[key]) for colour, own in enumerate(scores) if key in own]
    _, first, base = having[0]
    metric = metric_of(first, key)
    rows: list[list[Content]] = []
    for colour, run, one in having:
        against = (
            "" if run is first else _difference(one, base, metric) if _scored_alike(run, first) else "other images"
        )
        shown = bar(one.value, one.interval, colour) if metric.is_share else ""
        estimate = tag("strong", metric.text(one.value)), shown, range_text(one.interval, metric)
        rows.append([[swatch(colour), run.name], *estimate, one.basis, against])
    yield tag("h3", metric.title)
    yield table(
        (
            "Run",
            "Score",
            "",
            "95% interval",
            "Measured on",
            f"{'Points' if metric.is_share else 'Change'} against {first.name}",
        ),
        rows,
    )
    if others := [run.name for _, run, _ in having if not _scored_alike(run, first)]:
        yield warning(f"Not scored on the images of {first.name}, so not comparable with it: {', '.join(others)}.")


def _scored_alike(one: History, other: History) -> bool:
    first, second = ([run.record.data[VAL + name] for name in run.validation_sets[:1]] for run in (one, other))
    return bool(first) and first == second


def _difference(one: Score, base: Score, metric: Metric) -> str:
    if one.interval is None or base.interval is None:
        return metric.change(one.value - base.value)
    low, high = of_difference(one.value, one.interval, base.value, base.interval)
    return f"{metric.change(one.value - base.value)} ({metric.change(low)} to {metric.change(high)})"
