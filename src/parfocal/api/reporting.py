"""`report`."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.files import check_writable, user_path, write_text
from parfocal.core.messages import log
from parfocal.core.seeding import borrowed_globals
from parfocal.execution.team import alone, is_main_process
from parfocal.models.pretrained import is_hub_name
from parfocal.recipe.draft import Overrides
from parfocal.reporting.documents import Document, report_of_one, report_of_several
from parfocal.reporting.estimates import estimates
from parfocal.reporting.history import History
from parfocal.reporting.page import has_section, is_page
from parfocal.reporting.probing import Probe, with_overrides

PathLike = str | os.PathLike[str]

_MOST_IMAGES = 2000
_REPORT = "report.html"
_COMPARISON = Path("comparison.html")


@dataclass(frozen=True)
class Headline:
    run: Path
    metric: str | None
    """The one that picked the model. None without a model, or without validation."""
    value: float | None
    interval: tuple[float, float] | None
    """At 95 %."""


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
    trust_code: bool = False,
) -> ReportResult:
    """Write a run's report as one offline HTML file, by default `report.html` in the run.

    At most `images` images go through the network, by default 2,000; with 0 the report holds no picture. `overrides`
    say where the data lies now, and on which device to run. Several runs are compared, by default in `comparison.html`.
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
    if (images := _MOST_IMAGES if images is None else images) < 0:
        raise BadInputError(f"--images should be at least 0, not {images}.")
    histories = [History.read(path) for path in {path.resolve(): path for path in named}.values()]
    path = _target(output, histories[0].folder.path / _REPORT if len(histories) == 1 else _COMPARISON)
    if len(histories) == 1:
        return _write(_of_one(histories[0], overrides, images, trust_code), path, histories)
    if overrides:
        raise BadInputError("A comparison reads only what the runs stored, so it takes no KEY=VALUE.")
    return _write(report_of_several(histories), path, histories)


def report_if_wanted(run: Path, device: str, *, trust_code: bool) -> Path | None:
    """For the end of other work, which no failure here may undo: the report, if the run's `log.report` asks for it."""
    try:
        if not is_main_process() or not (history := History.read(run)).recipe.log.report:
            return None
        path = _target(None, run / _REPORT)
        return _write(_of_one(history, {"execution.device": device}, _MOST_IMAGES, trust_code), path, [history]).path
    except Exception as error:
        log.warning(f"The run is unharmed, but has no new report: {first_line(error)} Try: parfocal report {run}")
        return None


def _of_one(run: History, overrides: Overrides, images: int, trust_code: bool) -> Document:
    recipe = with_overrides(run, overrides)
    with borrowed_globals(), alone(recipe.execution.device) as team:
        return report_of_one(Probe(run, recipe, overrides, images, trust_code, team))


def _target(asked: PathLike | None, usual: Path) -> Path:
    path = usual if asked is None else user_path(asked)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise BadInputError(f"Cannot write a report to {path}: name a file that ends in .html.")
    if asked is None and (text := _text_at(path)) and not is_page(text):
        raise BadInputError(f"{path} is not a report of Parfocal's, and would be overwritten. Name a file with -o.")
    check_writable(path, "the report")
    return path


def _write(document: Document, path: Path, runs: list[History]) -> ReportResult:
    path.parent.mkdir(parents=True, exist_ok=True)
    before, earlier = _text_at(path), None
    # Without the data, its pictures could not be made again.
    if any(has_section(before, title) for title in document.left_out):
        names = (path.with_suffix(f".earlier-{number}{path.suffix}") for number in itertools.count(1))
        write_text(earlier := next(name for name in names if not name.exists()), before)
    write_text(path, document.html)
    return ReportResult(path, list(map(_headline, runs)), document.sections, document.left_out, earlier)


def _text_at(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="surrogateescape") if path.is_file() else ""


def _headline(run: History) -> Headline:
    if (estimate := estimates(run).get(run.metric)) is None:
        return Headline(run.folder.path, None, None, None)
    return Headline(run.folder.path, run.metric, estimate.value, estimate.interval)
