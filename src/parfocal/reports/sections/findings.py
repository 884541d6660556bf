"""Under the scores: what a user would do something about."""

from markupsafe import Markup

from parfocal.reports.history import History
from parfocal.reports.html.markup import Content, table
from parfocal.reports.html.page import link_to
from parfocal.reports.task_report import report_of

SUSPECTS, LABEL_NEXT = "Suspect labels", "Label these next"


def findings(run: History) -> Markup | None:
    rows: dict[str, Content] = report_of(run).findings() | {
        "Which labels should I check?": _suspects(run),
        "Would more images help?": _more_images(run),
    }
    answered = [(question, answer) for question, answer in rows.items() if answer]
    return table((), answered, "text findings") if answered else None


def _suspects(run: History) -> Content:
    if (suspects := run.record.suspects) is None:
        return None
    if not suspects:
        return "None stands out."
    count = "One training image looks" if len(suspects) == 1 else f"{len(suspects):,} training images look"
    return f"{count} wrongly labelled, or hard. See ", link_to(SUSPECTS), "."


def _more_images(run: History) -> Content:
    teaching, curve = run.record.teaching, run.record.learning_curve
    which = (" See ", link_to(LABEL_NEXT), ".") if teaching and teaching.label_next else ()
    if curve is None:
        return which
    verdict = "Probably." if curve.is_rising else "Perhaps not much."
    before, after = map(curve.metric.text, (curve.with_half, curve.with_all))
    return (
        f"{verdict} {curve.metric.title} in a quick trial, which fits only the last layer, goes from {before} with "
        f"{curve.images // 2:,} labelled images to {after} with {curve.images:,}.",
        which,
    )
