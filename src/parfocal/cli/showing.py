"""Results as text for people."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from parfocal.core.errors import some_of

if TYPE_CHECKING:
    from parfocal.api import results

_MOST_CLASSES_SHOWN = 30


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns, the first aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def training(result: results.TrainResult) -> str:
    lines = [
        f"{result.status.capitalize()} after {result.steps:,} updates.",
        f"{result.run / 'model.safetensors'} holds the {result.weights} weights of update {result.best_step:,}"
        + (f": {_metrics(result.metrics)}" if result.metrics else "."),
    ]
    if result.status == "stopped":
        lines.append(f"Go on with: parfocal train {shlex.quote(str(result.run))} train.stop_at=null --resume")
    return "\n".join(lines)


def demo(result: results.DemoResult) -> str:
    run, onnx, sample = (shlex.quote(str(path)) for path in (result.run, result.export.path, result.sample))
    return f"""{training(result)}
{export(result.export)}

Try next:
  parfocal predict {onnx} {sample} --top 3
  parfocal eval {run}
  parfocal train PHOTOS/    # your own images, one folder per class"""


def dry_run(result: results.DryRunResult) -> str:
    """Valid YAML, so that it can be saved as a recipe."""
    from parfocal.recipe.parsing import to_yaml

    summary = [
        f"classes: {result.classes:,} ({some_of([repr(name) for name in result.class_names], 10)})",
        f"images: {', '.join(f'{count:,} {name}' for name, count in result.samples.items())}",
        f"parameters: {result.parameters:,}",
        f"multiply-adds per image: {result.macs:,}",
        f"updates: {result.steps:,}",
        f"layout: {result.layout}",
    ]
    return to_yaml(result.recipe) + "\n" + "\n".join(f"# {line}" for line in summary)


def evaluation(result: results.EvalResult) -> str:
    classes = list(result.per_class.items())
    if len(classes) > _MOST_CLASSES_SHOWN:
        classes = sorted(classes, key=lambda entry: entry[1]["recall"])[:_MOST_CLASSES_SHOWN]
    title = "class" if len(classes) == len(result.per_class) else f"the {len(classes)} weakest classes"
    rows = [(title, "images", "recall", "precision")]
    rows += [
        (name, f"{one['samples']:,.0f}", f"{one['recall']:.1%}", f"{one['precision']:.1%}") for name, one in classes
    ]
    loss = "" if result.loss is None else f"  loss {result.loss:.4f}"
    return f"{table(rows)}\n\n{result.samples:,} images: {_metrics(result.metrics)}{loss}"


def predictions(result: results.PredictResult) -> str:
    return "\n".join(
        "\t".join([one.path, *(f"{label}\t{score:.4f}" for label, score in one.top.items())])
        for one in result.predictions
    )


def embeddings(result: results.EmbedResult) -> str:
    return f"Wrote {result.samples:,} embeddings of {result.dimensions} values to {result.path}."


def export(result: results.ExportResult) -> str:
    opset = "" if result.opset is None else f" (opset {result.opset})"
    return f"Wrote {result.path}{opset}. At batch 1, 2 and 7 it is within {result.max_abs_error:.1e} of PyTorch."


def _metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.2%}" for name, value in metrics.items())
