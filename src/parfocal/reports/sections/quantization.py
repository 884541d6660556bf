"""What `quantize` measured of the integer files in a run."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from markupsafe import Markup
from pydantic import TypeAdapter, ValidationError

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.extras import RUNTIMES
from parfocal.core.io.export_files import FINDINGS_SUFFIX
from parfocal.core.io.files import read_text, read_versioned_json
from parfocal.core.metrics import Metric
from parfocal.exports.int8.job import FINDINGS_VERSION, QuantizeResult
from parfocal.reports.history import History
from parfocal.reports.html.markup import bar, card, grid, joined, long_table, note, table, tag, tile, tiles, warning
from parfocal.reports.metrics import estimates, metric_of

_ROUNDING_OF_METRIC = 0.005
"""How far ONNX Runtime's score of the same weights on the same images is expected to lie from the run's."""


def findings_of(run: History) -> list[Path]:
    return sorted(run.folder.path.glob(f"*{FINDINGS_SUFFIX}"))


def read_findings(path: Path) -> QuantizeResult:
    try:
        return TypeAdapter(QuantizeResult).validate_python(read_versioned_json(read_text(path), path, FINDINGS_VERSION))
    except ValidationError as error:
        raise BadInputError(f"{path} is damaged: {first_line(error)}") from error


def quantized_files(run: History) -> Markup:
    if not (paths := findings_of(run)):
        return note(
            "The scores above are of simulated integer arithmetic. "
            "parfocal quantize writes the file, and adds its accuracy, size, latency and layer sensitivity here."
        )
    parts: list[Markup] = []
    for path in paths:
        try:
            parts += _file(run, read_findings(path))
        except BadInputError as error:
            parts.append(warning(str(error)))
    return joined(parts)


def file_size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"


def _file(run: History, found: QuantizeResult) -> Iterator[Markup]:
    yield tag("h3", f"{found.path} · {found.profile} profile" + f" · opset {found.opset}" * bool(found.opset))
    stored, metric = estimates(run), run.metric
    own = run.record.model.metrics if run.record.model else {}
    is_comparable = metric in own and metric in found.float
    if run.recipe.quantization is not None:
        yield note("This run was trained with quantization, so float here is its own weights without the rounding.")
    elif is_comparable and abs(own[metric] - found.float[metric]) > _ROUNDING_OF_METRIC * max(1, abs(own[metric])):
        yield warning("Its float score is not the run's: it was measured on other images, or of earlier weights.")
    yield tiles(_tiles(found, metric, metric_of(run)))
    runtime = RUNTIMES.get(str(found.verified_in))
    yield note(f"Measured in {runtime} on {found.samples:,} images. The latency is that machine's.")
    scores = [
        (one.title, one.text(value, 2), one.text(found.quantized[key], 2), one.change(found.quantized[key] - value, 2))
        for key, value, one in ((key, value, metric_of(run, key)) for key, value in found.float.items())
        if key in stored or not stored
    ]
    steps = [(step.name, f"{step.sqnr:.1f} dB", "kept" if step.kept else "dropped") for step in found.calibration]
    makeup = {
        "Integer operators": _counted(found.integer_operators),
        "Float operators": _counted(found.float_operators),
        "Layers in float": ", ".join(found.float_layers) or "none",
    }
    highest = max([1.0, *found.sensitivity.values()])
    layers = [
        (name + " (in float)" * (name in found.float_layers), f"{sqnr:.1f} dB", bar(max(0, sqnr) / highest))
        for name, sqnr in found.sensitivity.items()
    ]
    yield grid(
        card(
            "Accuracy",
            table(("", "Float", "Quantized", "Change"), scores) if scores else note("The images had no labels."),
        ),
        card("The file", table((), makeup.items(), "text")),
        card(
            "Layer sensitivity",
            note("The outputs' signal to noise if only that layer were quantized. The lowest hurts most."),
            long_table(("Layer", "SQNR", ""), layers, "layers"),
        ),
        card("Calibration steps", table(("Step", "SQNR after it", ""), steps)) if steps else None,
    )


def _tiles(found: QuantizeResult, key: str, metric: Metric) -> Iterator[Markup]:
    if key in found.quantized:
        change = metric.change(found.quantized[key] - found.float[key], 2) + " points" * metric.is_share
        yield tile(metric.title, metric.text(found.quantized[key]), f"{change} against float")
    yield tile("Agreement with float", f"{found.agreement:.1%}", f"at an SQNR of {found.sqnr:.1f} dB")
    size, latency = found.size["quantized"], found.latency["quantized"]
    yield tile(
        "Size", file_size(size), f"{size / found.size['float']:.0%} of {file_size(found.size['float'])} in float"
    )
    speed = found.latency["float"] / latency
    pace = f"{speed:.2f} times as fast as" if speed >= 1 else f"{1 / speed:.2f} times slower than"
    yield tile("One image, one thread", f"{latency:,.2f} ms", f"{pace} float, at {found.latency['float']:,.2f} ms")


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} × {count}" for name, count in counts.items()) or "none"
