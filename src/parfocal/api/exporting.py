"""`export`."""

import os

from parfocal.api.results import ExportResult
from parfocal.deploy.exporting import check_target, choose_opset, export_network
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
    """Write a run's model as `.onnx` or `.pt2`, by default `model.onnx` in the run, and verify it against PyTorch."""
    source = find_model(run, overrides, trust_code=trust_code)
    path = source.export_path(output, ".onnx")
    check_target(path, opset)
    opset = choose_opset(opset, source.description)
    error = export_network(source.load_network(), source.description, path, opset)
    return ExportResult(path, opset if path.suffix.lower() == ".onnx" else None, error)
