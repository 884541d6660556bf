"""`export`."""

import os

from parfocal.api.results import ExportResult
from parfocal.deploy.exporting import check_target, choose_opset, export_network
from parfocal.deploy.model_folder import check_folder, export_folder
from parfocal.deploy.opening import find_model
from parfocal.recipe.draft import Overrides


def export(
    run: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str] | None = None,
    opset: int | None = None,
    trust_code: bool = False,
) -> ExportResult:
    """Write a run's model as `.onnx` or `.pt2`, by default `model.onnx` in the run, and verify it against PyTorch.

    An `output` that is a folder, ends in a slash or has no extension gets a model folder, which timm loads.
    """
    source = find_model(run, overrides, trust_code=trust_code)
    path = source.export_path(output, ".onnx")
    is_folder = os.fspath(output or "").endswith(("/", os.sep)) or not path.suffix or path.is_dir()
    if is_folder:
        check_folder(path)
    check_target(path / "model.onnx" if is_folder else path, opset)
    opset = choose_opset(opset, source.description)
    if is_folder:
        return ExportResult(path, opset, export_folder(source, path, opset))
    error = export_network(source.load_network(), source.description, path, opset)
    return ExportResult(path, opset if path.suffix.lower() == ".onnx" else None, error)
