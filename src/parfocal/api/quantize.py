"""`quantize`."""

import os
from dataclasses import replace
from pathlib import Path

from parfocal.api.models import model_from
from parfocal.api.provide import named
from parfocal.api.report import report_if_wanted
from parfocal.config.draft import Draft, Overrides
from parfocal.config.sections.quantization import Profile, Quantization
from parfocal.core.errors import BadInputError
from parfocal.core.io.export_files import findings_file
from parfocal.core.messages import log
from parfocal.distributed.process_group import alone
from parfocal.exports.int8.calibration_data import with_located_data
from parfocal.exports.int8.job import QuantizationJob, QuantizeResult
from parfocal.exports.targets import target_named
from parfocal.exports.writer import check_opset, choose_opset
from parfocal.inference.source import ModelSource


def quantize(
    run: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str] | None = None,
    target: str | None = None,
    opset: int | None = None,
    with_preprocessing: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> QuantizeResult:
    """Calibrate a model on `data.train`, write it in integers, and measure the file on `data.val` beside a float one.

    `target` is the runtime: `onnxruntime`, `openvino`, `web`, `litert` or `tensorrt`.
    The default `output` is `model.int8.onnx` in the run. A run that was trained with quantization is only measured.
    `with_preprocessing` makes the file take one image's raw pixels, of any size, and give scores.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    source = model_from(
        run, overrides := named(overrides), trust_code=trust_code, also_used=["quantization", "export.opset"]
    )
    with target_named(target, Path(output or "")) as runtime:
        path, settings = (
            source.export_path(output, runtime.default_suffix(is_quantized=True)),
            _settings(source, None if _names_profile(overrides) else runtime.profile),
        )
        opset = runtime.asked_opset(opset, source.settings.export.opset)
        runtime.check(path, settings, with_preprocessing=with_preprocessing)
        place = runtime.output(path, source.file, overwrite=overwrite)
        place = replace(place, companions=[*place.companions, findings_file(path).name])
        check_opset(path, opset, is_quantized=True)
        opset = choose_opset(opset, source.metadata.quantized(settings))
        place.check()
        if source.settings.execution.processes > 1:
            log.warning("execution.processes has no effect on `quantize`, which runs in one.")
        with alone(source.settings.execution.device) as process_group:
            job = QuantizationJob(with_located_data(source), settings, runtime, opset, process_group.device)
            result = job.write(place, with_preprocessing=with_preprocessing)
    if source.run is not None and path.parent.samefile(source.run.path):
        report_if_wanted(source.run.path, source.settings.execution.device, trust_code=trust_code)
    return result


def _names_profile(overrides: Overrides) -> bool:
    (draft := Draft()).override(overrides)
    return isinstance(section := draft.tree.get("quantization") or {}, str) or "profile" in section


def _settings(source: ModelSource, profile: Profile | None) -> Quantization:
    """`profile` is the target's, unless the user has named one."""
    asked, trained = source.settings.quantization, source.metadata.quantization
    if trained is None:
        asked = asked or Quantization()
        return asked if profile in (None, "fast") else asked.model_copy(update={"profile": profile})
    if asked is None:
        return trained
    keys = {key.split(".")[1] for key in source.given if key.startswith("quantization.")}
    usual = Quantization()
    keys = keys or {key for key in Quantization.model_fields if getattr(asked, key) != getattr(usual, key)}
    given = asked.model_dump(include=keys if profile else {*keys, "profile"})
    if Quantization.model_validate(trained.model_dump() | given | {"max_drop": None}) != trained.model_copy(
        update={"max_drop": None}
    ):
        raise BadInputError(
            f"{source.name} was trained for its quantization, so of that section only max_drop can be set. "
            "For other settings, quantize the float run."
        )
    return trained.model_copy(update={"max_drop": asked.max_drop})
