"""`export`."""

import os

from parfocal.api.results import ExportResult
from parfocal.core.errors import BadInputError
from parfocal.core.files import user_path
from parfocal.deploy.exporting import DEFAULT_OPSET, check_target, export_network
from parfocal.deploy.opening import find_model
from parfocal.models.pretrained import is_hub_name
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
    if source.is_onnx:
        raise BadInputError(f"{source.name} is an export already. Name the run folder that it came from.")
    if output is None:
        output = (
            f"{source.name.rpartition('/')[2]}.onnx" if is_hub_name(source.name) else source.file.with_suffix(".onnx")
        )
    path = user_path(output)
    check_target(path, opset)
    opset = DEFAULT_OPSET if opset is None else opset
    error = export_network(source.load_network(), source.description, path, opset)
    return ExportResult(path, opset if path.suffix.lower() == ".onnx" else None, error)
