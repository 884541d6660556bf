"""Which sections a report has. One that cannot be made is left out with its reason, and the others stand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from markupsafe import Markup

from parfocal.core.errors import ParfocalError, first_line
from parfocal.core.messages import log
from parfocal.reports.context import ReportContext, UnavailableError
from parfocal.reports.history import History
from parfocal.reports.html.markup import tag, warning
from parfocal.reports.html.page import Section, page
from parfocal.reports.sections import comparison
from parfocal.reports.sections.augmented import augmented_samples
from parfocal.reports.sections.curves import curves_of_one, curves_of_several
from parfocal.reports.sections.findings import LABEL_NEXT, SUSPECTS
from parfocal.reports.sections.overview import choice, facts, overview, subtitle
from parfocal.reports.sections.quantization import findings_of, quantized_files
from parfocal.reports.sections.recipes import recipe_differences, resolved_recipe
from parfocal.reports.sections.suspects import suspects_of_run
from parfocal.reports.sections.unlabelled import label_next, teacher_and_student
from parfocal.reports.task_report import Makers, report_of


@dataclass(frozen=True)
class Document:
    html: str
    sections: list[str]
    left_out: dict[str, str]


def report_of_one(context: ReportContext) -> Document:
    run = context.run
    makers: Makers = {"Teacher and student": partial(teacher_and_student, run)} if run.record.teaching else {}
    makers |= report_of(run).sections(context)
    if run.record.suspects is not None:
        makers[SUSPECTS] = partial(suspects_of_run, context)
    if run.record.teaching is not None:
        makers[LABEL_NEXT] = partial(label_next, context)
    if run.record.total_steps:
        makers["Curves"] = partial(curves_of_one, run)
    if run.recipe.quantization is not None or findings_of(run):
        makers["Quantization"] = partial(quantized_files, run)
    if run.record.search is not None:
        makers["Choice of network"] = partial(choice, run.record.search)
    makers["Augmented samples"] = partial(augmented_samples, context)
    makers["Recipe"] = partial(resolved_recipe, run)
    makers["Setting"] = partial(facts, run)
    return _document(run.name, subtitle(run), overview(run), makers)


def report_of_several(runs: Sequence[History]) -> Document:
    runs = comparison.named_apart(runs)
    makers = {"Recipe differences": recipe_differences, "Curves": curves_of_several, "Figures": comparison.all_figures}
    if any(map(findings_of, runs)):
        makers["Quantization"] = comparison.quantized_files
    return _document(
        f"{len(runs)} runs compared",
        " · ".join(run.name for run in runs),
        comparison.results(runs),
        {title: partial(make, runs) for title, make in makers.items()},
    )


def _document(title: str, subtitle: str, opening: Markup, makers: Makers) -> Document:
    sections, left_out = [], {}
    for name, make in makers.items():
        try:
            sections.append(Section(name, make()))
        except (UnavailableError, ParfocalError) as error:
            left_out[name] = str(error)
        except Exception as error:  # such as a model that does not fit on one device
            left_out[name] = f"It failed with {type(error).__name__}: {first_line(error)}"
            log.warning(f"The report goes without its section {name}. {left_out[name]}")
    gaps = [
        warning(tag("b", f"Left out: {', '.join(name for name in left_out if left_out[name] == reason)}."), " ", reason)
        for reason in dict.fromkeys(left_out.values())
    ]
    return Document(page(title, subtitle, [opening, gaps], sections), [one.title for one in sections], left_out)
