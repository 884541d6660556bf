"""Results as text for people."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from parfocal.core.errors import some_of
from parfocal.core.extras import RUNTIMES
from parfocal.core.messages import columns, one_cell
from parfocal.core.metrics import metric_named, metrics_text
from parfocal.tasks import task_spec

if TYPE_CHECKING:
    from parfocal.alignment.job import AlignResult
    from parfocal.api import results
    from parfocal.api.convert import ConvertResult
    from parfocal.api.doctor import DoctorResult
    from parfocal.api.plan import PlanResult
    from parfocal.api.report import Headline, ReportResult
    from parfocal.exports.int8.job import QuantizeResult
    from parfocal.prediction.results import EmbedResult, PredictResult


def training(result: results.TrainResult) -> str:
    """How good the model is, where it is, and the next command."""
    run = shlex.quote(str(result.run))
    commands = [task_spec(result.task).use.format(run=run), *[f"export {run}"] * (not result.exports)]
    commands = [f"train {run} --resume"] if result.status == "stopped" else commands
    return "\n".join([_outcome(result), "", "Next:", *(f"  parfocal {one}" for one in commands)])


def _outcome(result: results.TrainResult) -> str:
    metric = metric_named(result.metric_info, result.metric)
    lines = [f"{result.status.capitalize()}{f' after {result.steps:,} steps' * bool(result.steps)}.", ""]
    if result.teaching is not None:
        lines += [columns(result.teaching.rows(metric), 1), ""]
    if (one := result.estimate) is not None:
        value, low, high = map(metric.text, (one.value, one.low, one.high))
        lines.append(f"{metric.title} to expect on new images: {value} (95% interval: {low} to {high}).")
        lines.append(f"  From {one.method}.")
    elif result.metric in result.metrics:
        lines.append(f"{metric.title} on the validation images: {metric.text(result.metrics[result.metric])}.")
    if result.no_estimate:
        lines.append(f"There is no estimate for new images: {result.no_estimate}.")
    if result.test is not None and result.metric in result.test:
        lines.append(f"{metric.title} on the test images: {metric.text(result.test[result.metric])}.")
    lines.append(f"The model is in {result.run}" + (f", and its report is {result.report}." if result.report else "."))
    return "\n".join([*lines, *map(export, result.exports)])


def demo(result: results.DemoResult) -> str:
    run, onnx, sample = (shlex.quote(str(path)) for path in (result.run, result.export.path, result.sample))
    int8, metric = result.quantization, metric_named(result.metric_info, result.metric)
    return f"""{_outcome(result)}

Split over two processes: {alignment(result.alignment).splitlines()[0]}
{export(result.export)}
Wrote {int8.path}, the model in 8-bit integers. {metric.title}: {metric.text(int8.quantized[result.metric])}.

Next:
  parfocal predict {onnx} {sample} --top 3
  parfocal eval {run}
  parfocal train PHOTOS/    # your own images, one folder per class"""


def dry_run(result: results.DryRunResult) -> str:
    """Valid YAML, so that it can be saved as a recipe."""
    from parfocal.config.formats import to_yaml

    names = ", ".join(map(repr, result.class_names[:10]))
    summary = [
        f"classes: {result.classes:,}" + (f" ({names}{', …' * (result.classes > 10)})" if names else ""),
        f"images: {', '.join(f'{count:,} {name}' for name, count in result.samples.items())}",
        f"parameters: {result.parameters:,}",
        f"multiply-adds per image: {result.macs:,}",
        f"steps: {result.steps:,}",
        f"layout: {result.layout}",
    ]
    return to_yaml(result.recipe) + "\n" + "\n".join(f"# {line}" for line in summary)


def evaluation(result: results.EvalResult) -> str:
    loss = "" if result.loss is None else f"  loss {result.loss:.4f}"
    summary = f"{result.samples:,} images: {metrics_text(result.metrics, result.metric_info)}{loss}"
    return "\n".join([*([columns(result.table), ""] if result.table else []), summary, result.remark]).rstrip()


def predictions(result: PredictResult) -> str:
    if result.path is not None:
        unknown = sum(one.unknown for one in result)
        return f"Wrote {len(result):,} predictions to {result.path}." + f" Unknown images: {unknown:,}." * bool(unknown)
    return "\n".join("\t".join(map(one_cell, [one.path, *one.cells(), *["unknown"] * one.unknown])) for one in result)


def embeddings(result: EmbedResult) -> str:
    total = f" It now holds {result.stored:,}." * (result.stored > result.samples)
    return f"Wrote {result.samples:,} embeddings of {result.dimensions} values to {result.path}.{total}"


def export(result: results.ExportResult) -> str:
    runtime = RUNTIMES[str(result.verified_in)]
    return f"{_wrote(result)} Run in {runtime}, its outputs are within {result.max_abs_error:.1e} of the model's."


def _wrote(result: results.ExportResult | QuantizeResult) -> str:
    opset = "" if result.opset is None else f" (opset {result.opset})"
    more = {
        "tensorrt": " It keeps TensorRT's rules, but TensorRT itself has not run it.",
        "web": f" To try it, serve that folder and open {result.path.name}.html.",
    }
    return f"Wrote {result.path}{opset}.{more.get(result.target, '')}"


def quantization(result: QuantizeResult) -> str:
    """What to decide on. The report and `--json` also have the operators, the noise and each layer."""
    named = {name: metric_named(result.metric_info, name) for name in result.float}
    rows: list[Sequence[str]] = [
        (one.title, one.text(result.float[name]), one.text(result.quantized[name]))
        for name, one in named.items()
        if not one.is_trivial
    ]
    rows.append(("Size", *map(_size, result.size.values())))
    rows.append(("One image, on one thread", *(f"{time:,.2f} ms" for time in result.latency.values())))
    speed = result.latency["float"] / result.latency["quantized"]
    pace = f"{speed:.2f} times as fast as" if speed > 1 else f"SLOWER, by {1 / speed:.2f} times, than"
    caveat = ", which says nothing of a GPU" if result.target == "tensorrt" else ""
    kept = f"Layers that stay in float: {some_of(result.float_layers)}." if result.float_layers else ""
    lines = [
        f"On this machine the file is {pace} float{caveat}.",
        f"On {result.samples:,} images its agreement with the float model is {result.agreement:.1%}.",
        kept,
        _wrote(result),
    ]
    table = columns([(f"In {RUNTIMES[str(result.verified_in)]}", "Float", "Integer"), *rows])
    return "\n".join([table, "", *filter(None, lines)])


def conversion(result: ConvertResult) -> str:
    """Without a file, valid YAML."""
    by_reason: dict[str, list[str]] = {}
    for note in result.notes:
        if result.path or note.status == "ignored":  # the recipe's own heading has the others
            by_reason.setdefault(f"({note.status}) {note.reason}", []).append(note.key)
    lines = [f"{', '.join(keys)}: {reason}" for reason, keys in by_reason.items()]
    if result.path:
        return "\n".join([*lines, f"Wrote {result.path}."])
    return "\n".join([result.text, *(f"# {' '.join(line.split())}" for line in lines)]).rstrip()


def diagnosis(result: DoctorResult) -> str:
    """In Markdown, to paste into a bug report."""
    verdicts = {True: "ok", False: "WRONG", None: ""}
    rows = [
        (one.device, one.name, verdicts[one.passed], one_cell(one.result).replace("|", "\\|"), f"{one.seconds:.0f}")
        for one in result.checks
    ]
    wrong = sum(one.passed is False for one in result.checks)
    return "\n".join(
        [
            f"{result.system}; " + ", ".join(f"{name} {version}" for name, version in result.versions.items()),
            *(f"- {name}: {about}" for name, about in result.devices.items()),
            "",
            *(
                f"| {' | '.join(row)} |"
                for row in [("Device", "Check", "Verdict", "Result", "Seconds"), ("---",) * 5, *rows]
            ),
            "",
            f"{wrong} of the checks went wrong. Please report this table." if wrong else "This machine trains rightly.",
        ]
    )


def alignment(result: AlignResult) -> str:
    verdict = "Aligned" if result.aligned else "NOT ALIGNED"
    lines = [
        f"{verdict}: the worst error in {result.updates} steps is {result.worst.error:.1e}, "
        f"and the limit in {result.precision} is {result.limit:.0e}."
    ]
    if result.worst_tensors:
        kinds = [(kind, f"{error:.1e}") for kind, error in result.worst_by_kind.items()]
        tensors = [(one.name, one.kind, f"{one.error:.1e}") for one in result.worst_tensors]
        lines += [
            "",
            columns([("compared", "error"), *kinds]),
            "",
            columns([("worst tensors", "", "error"), *tensors]),
            "",
        ]
    else:
        lines.append("No step could be applied: every gradient overflowed, or the loss is not finite.")
    if result.first_departure:
        lines.append(f"The first to depart is {result.first_departure}.")
    lines += [
        f"In {name} the worst error was {error:.1e}, which is rounding." for name, error in result.rounding.items()
    ]
    if cost := result.precision_cost:
        lines.append(f"Apart from that, half precision costs up to {cost.error:.1e} against fp32, in {cost.name}.")
    if result.unkeyed_draws:
        lines.append(f"These draw at random, but not by sample, so layouts differ: {some_of(result.unkeyed_draws)}.")
    if result.perturbed:
        lines.append(f"{len(result.perturbed)} tensors that start at zero were perturbed.")
    if result.not_exercised:
        lines.append(f"Not exercised, as no gradient reached them: {some_of(result.not_exercised, 20)}.")
    return "\n".join(lines).rstrip()


def plan(result: PlanResult) -> str:
    layouts = {"as written": result.current, "proposed" if result.fits else "the least": result.proposed}
    shown = {title: prediction for title, prediction in layouts.items() if prediction is not None}
    labels = {
        "weights": "weights",
        "optimizer_state": "optimizer state",
        **({"centers": "class centres"} if any(one.centers for one in shown.values()) else {}),
        "gradients": "gradients",
        "activations": "activations",
        "peak_memory": "peak memory",
        "traffic": "sent per step",
    }
    rows = [(label, *(_size(getattr(one, key)) for one in shown.values())) for key, label in labels.items()]
    lines = [
        columns([("per device", *shown), *rows]),
        "",
        *(f"{title}: {one.layout}" for title, one in shown.items()),
        "",
    ]
    if not result.fits:
        advice = "Use more devices, a smaller train.norm_batch or data.size, or execution.half."
        return "\n".join([*lines, f"No layout fits {result.devices} devices of {_size(result.memory)}. {advice}"])
    changes = {key: value for key, value in result.execution.items() if key != "processes" or value == result.devices}
    keys = " ".join(
        shlex.quote(f"execution.{key}={json.dumps(value).strip(chr(34))}") for key, value in changes.items()
    )
    launcher = "" if "processes" in changes else ", under torchrun"
    return "\n".join([*lines, f"For {result.devices} devices of {_size(result.memory)}{launcher}:", f"  {keys}"])


def report(result: ReportResult) -> str:
    lines = list(map(_headline, result.runs))
    for reason in dict.fromkeys(result.left_out.values()):
        lines.append(f"Left out: {', '.join(name for name, own in result.left_out.items() if own == reason)}. {reason}")
    if result.earlier:
        lines.append(f"The earlier report had more, and is kept as {result.earlier}.")
    return "\n".join([*lines, f"Wrote {result.path}."])


def _headline(one: Headline) -> str:
    if one.value is None or (metric := one.metric_info) is None:
        return f"{one.run}: no scores"
    interval = f" (95% interval: {' to '.join(metric.text(end, 2) for end in one.interval)})" if one.interval else ""
    return f"{one.run}: {one.metric} {metric.text(one.value, 2)}{interval}"


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
