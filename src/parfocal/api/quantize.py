"""`quantize`."""

import os
from dataclasses import replace

from parfocal.api.provide import named
from parfocal.api.report import report_if_wanted
from parfocal.config.draft import Overrides
from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.distributed.process_group import alone
from parfocal.exports.comparison import with_located_data
from parfocal.exports.quantized import QuantizationJob, QuantizeResult
from parfocal.exports.writer import check_opset, choose_opset, export_target
from parfocal.inference.source import ModelSource, find_model
from parfocal.training.runs.stale_exports import FINDINGS_SUFFIX


def quantize(
    run: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str] | None = None,
    opset: int | None = None,
    with_preprocessing: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> QuantizeResult:
    """Calibrate a model on `data.train`, write it as QDQ ONNX, and measure the file on `data.val` beside a float one.

    The default `output` is `model.int8.onnx` in the run. A run that was trained with quantization is only measured.
    `with_preprocessing` makes the file take one image's raw pixels, of any size, and give scores.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    source = find_model(run, named(overrides), trust_code=trust_code, also_used=["quantization", "export.opset"])
    opset = source.settings.export.opset if opset is None else opset
    path, settings = source.export_path(output, ".int8.onnx"), _settings(source)
    if path.suffix.lower() != ".onnx":
        raise BadInputError(f"Cannot write a quantized model to {path}: name a file that ends in .onnx.")
    target = export_target(path, source.file, overwrite=overwrite)
    target = replace(target, companions=[path.with_suffix(FINDINGS_SUFFIX).name])
    check_opset(path, opset, is_quantized=True)
    opset = choose_opset(opset, source.metadata.quantized(settings))
    target.check()
    if source.settings.execution.processes > 1:
        log.warning("execution.processes has no effect on `quantize`, which runs in one.")
    with alone(source.settings.execution.device) as process_group:
        job = QuantizationJob(with_located_data(source), settings, opset, process_group.device)
        result = job.write(target, with_preprocessing=with_preprocessing)
    if source.run is not None and path.parent.samefile(source.run.path):
        report_if_wanted(source.run.path, source.settings.execution.device, trust_code=trust_code)
    return result


def _settings(source: ModelSource) -> Quantization:
    asked, trained = source.settings.quantization, source.metadata.quantization
    if trained is None or asked is None:
        return trained or asked or Quantization()
    keys = {key.split(".")[1] for key in source.given if key.startswith("quantization.")}
    usual = Quantization()
    keys = keys or {key for key in Quantization.model_fields if getattr(asked, key) != getattr(usual, key)}
    given = asked.model_dump(include=keys)
    if Quantization.model_validate(trained.model_dump() | given | {"max_drop": None}) != trained.model_copy(
        update={"max_drop": None}
    ):
        raise BadInputError(
            f"{source.name} was trained for its quantization, so of that section only max_drop can be set. "
            "For other settings, quantize the float run."
        )
    return trained.model_copy(update={"max_drop": asked.max_drop})
