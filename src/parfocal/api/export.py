"""`export`."""

import os

from parfocal.api.results import ExportResult
from parfocal.config.draft import Overrides
from parfocal.core.errors import BadInputError
from parfocal.exports.model_folder import export_folder, folder_target
from parfocal.exports.with_preprocessing import add_preprocessing
from parfocal.exports.writer import check_opset, choose_opset, export_target, write_verified
from parfocal.inference.source import find_model


def export(
    run: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str] | None = None,
    opset: int | None = None,
    with_preprocessing: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> ExportResult:
    """Write a run's model as `.onnx` or `.pt2`, by default `model.onnx` in the run, and verify it against PyTorch.

    An `output` that is a folder, ends in a slash or has no extension gets a model folder, which timm loads.
    `with_preprocessing` makes an ONNX file take one image's raw pixels, of any size, and give scores.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    source = find_model(run, overrides, trust_code=trust_code, also_used=["export.opset"])
    opset = source.settings.export.opset if opset is None else opset
    path = source.export_path(output, ".onnx")
    is_folder = os.fspath(output or "").endswith(("/", os.sep)) or not path.suffix or path.is_dir()
    if with_preprocessing and (is_folder or path.suffix.lower() != ".onnx"):
        raise BadInputError("--with-preprocessing is for a single ONNX file: name one that ends in .onnx.")
    if is_folder:
        target = folder_target(path, source, overwrite=overwrite)
    else:
        target = export_target(path, source.file, overwrite=overwrite)
    check_opset(target.path, opset, is_quantized=source.metadata.quantization is not None)
    opset = choose_opset(opset, source.metadata)
    target.check()
    if is_folder:
        return ExportResult(path, opset, export_folder(source, target, opset))
    network = source.load_network()
    with target.staged() as trial:
        error = write_verified(network, source.metadata, trial, opset)
        if with_preprocessing:
            add_preprocessing(trial, source.metadata)
    return ExportResult(path, opset if path.suffix.lower() == ".onnx" else None, error)
