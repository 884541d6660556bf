"""The command `report`, and its result as text."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import parfocal
from parfocal.cli.commands import Debug, Json, TrustCode, _paths_and_overrides, app
from parfocal.cli.outcome import perform

if TYPE_CHECKING:
    from parfocal.api.reporting import Headline, ReportResult


@app.command()
def report(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [KEY=VALUE]...", help="Run folders. For data that has moved: data.train=PATH data.val=PATH."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE.html", help="Default: RUN/report.html, or comparison.html."),
    ] = None,
    images: Annotated[
        int | None,
        typer.Option("--images", metavar="N", help="The most to run the model on; 0 shows none. Default: 2000."),
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a run's report as one HTML file, or compare several runs."""
    runs, overrides = _paths_and_overrides(arguments)
    perform(
        lambda: parfocal.report(runs, overrides, output=output, images=images, trust_code=trust_code),
        _shown,
        as_json,
        debug,
    )


def _shown(result: "ReportResult") -> str:
    lines = list(map(_headline, result.runs))
    for reason in dict.fromkeys(result.left_out.values()):
        lines.append(f"Left out: {', '.join(name for name, own in result.left_out.items() if own == reason)}. {reason}")
    if result.earlier:
        lines.append(f"The earlier report had more, and is kept as {result.earlier}.")
    return "\n".join([*lines, f"Wrote {result.path}."])


def _headline(one: "Headline") -> str:
    if one.value is None:
        return f"{one.run}: no scores"
    interval = f" (95% interval: {one.interval[0]:.2%} to {one.interval[1]:.2%})" if one.interval else ""
    return f"{one.run}: {one.metric} {one.value:.2%}{interval}"
