"""`report`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from parfocal.config.draft import Overrides
from parfocal.config.recipe import REPORTED_IMAGES
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import PathLike, user_path
from parfocal.core.io.outputs import Output, set_aside
from parfocal.core.messages import log
from parfocal.core.metrics import Metric
from parfocal.core.seeding import borrowed_globals
from parfocal.core.system.processes import is_main_process
from parfocal.distributed.process_group import alone
from parfocal.models.weights.pretrained import is_hub_name
from parfocal.reports.context import ReportContext, with_overrides
from parfocal.reports.documents import Document, report_of_one, report_of_several
from parfocal.reports.history import History
from parfocal.reports.html.page import has_section
from parfocal.reports.metrics import estimates, metric_of

_REPORT = "report.html"
_COMPARISON = Path("comparison.html")


@dataclass(frozen=True)
class Headline:
    run: Path
    metric: str | None
    """The one that picked the model. None without a model, or without anything to score it on."""
    value: float | None
    """The run's estimate, if it has one."""
    interval: tuple[float, float] | None
    """At 95 %."""
    metric_info: Metric | None = field(default=None, repr=False)


@dataclass(frozen=True)
class ReportResult:
    path: Path
    runs: list[Headline]
    sections: list[str]
    left_out: dict[str, str]
    """The sections that could not be made, each with the reason."""
    earlier: Path | None
    """Where the report that was in this place has been kept, if it had some of those."""


def report(
    runs: PathLike | Iterable[PathLike],
    overrides: Overrides = (),
    *,
    output: PathLike | None = None,
    images: int | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> ReportResult:
    """Write a run's report as one offline HTML file, by default `report.html` in the run.

    At most `images` images go through the network, by default 2,000; with 0 the report holds no picture. `overrides`
    say where the data lies now, and on which device to run. Several runs are compared, by default in `comparison.html`.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    runs = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if hub := next((run for run in map(str, runs) if is_hub_name(run)), None):
        raise BadInputError(
            f"{hub} has no run to report on. This makes one, without training: "
            f"parfocal train DATA model.name={hub} train.steps=0"
        )
    named = list(map(user_path, runs))
    if not named:
        raise BadInputError("Name at least one run folder.")
    if (images := REPORTED_IMAGES if images is None else images) < 0:
        raise BadInputError(f"--images should be at least 0, not {images}.")
    histories = [History.read(path) for path in {path.resolve(): path for path in named}.values()]
    usual = histories[0].folder.path / _REPORT if len(histories) == 1 else _COMPARISON
    target = _target(usual if output is None else user_path(output), overwrite)
    if len(histories) == 1:
        return _write(_of_one(histories[0], overrides, images, trust_code), target, histories)
    if overrides:
        raise BadInputError("A comparison reads only what the runs stored, so it takes no KEY=VALUE.")
    return _write(report_of_several(histories), target, histories)


def report_if_wanted(run: Path, device: str, *, trust_code: bool, overwrite: bool = False) -> Path | None:
    """For the end of other work, which no failure here may undo: the report, if the run's `log.report` asks for it."""
    try:
        if not is_main_process() or not (history := History.read(run)).recipe.log.report:
            return None
        target = _target(run / _REPORT, overwrite)
        return _write(
            _of_one(history, {"execution.device": device}, REPORTED_IMAGES, trust_code), target, [history]
        ).path
    except Exception as error:
        log.warning(f"The run is unharmed, but has no new report: {first_line(error)} Try: parfocal report {run}")
        return None


def _of_one(run: History, overrides: Overrides, images: int, trust_code: bool) -> Document:
    recipe = with_overrides(run, overrides)
    with borrowed_globals(), alone(recipe.execution.device) as process_group:
        return report_of_one(ReportContext(run, recipe, overrides, images, trust_code, process_group))


def _target(path: Path, overwrite: bool) -> Output:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise BadInputError(f"Cannot write a report to {path}: name a file that ends in .html.")
    (target := Output(path, "the report", overwrite)).check()
    return target


def _write(document: Document, target: Output, runs: list[History]) -> ReportResult:
    path = target.path
    before = path.read_text(encoding="utf-8", errors="surrogateescape") if path.is_file() else ""
    # Without the data, its pictures could not be made again.
    earlier = set_aside(path) if any(has_section(before, title) for title in document.left_out) else None
    target.write_text(document.html)
    return ReportResult(path, list(map(_headline, runs)), document.sections, document.left_out, earlier)


def _headline(run: History) -> Headline:
    if (estimate := estimates(run).get(run.metric)) is None:
        return Headline(run.folder.path, None, None, None)
    return Headline(run.folder.path, run.metric, estimate.value, estimate.interval, metric_of(run))
