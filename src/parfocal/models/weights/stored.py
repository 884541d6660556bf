"""`model.safetensors`: a network's weights, with its metadata."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from parfocal.config.loader import is_run
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import replacing
from parfocal.models.metadata import METADATA_KEY, RUN_WEIGHTS, ModelMetadata


def run_weights(folder: Path) -> Path:
    """The network to deploy of a run folder."""
    if (folder / RUN_WEIGHTS).is_file():
        return folder / RUN_WEIGHTS
    if is_run(folder):
        raise BadInputError(f"The run {folder} has no model yet. Go on with: parfocal train {folder} --resume")
    raise BadInputError(f"{folder} is not a run folder: it has no {RUN_WEIGHTS}.")


def read_metadata(path: Path) -> ModelMetadata | None:
    """The metadata in a safetensors file, if Parfocal wrote it."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
    except (SafetensorError, OSError) as error:
        raise BadInputError(f"{path} is damaged, or not a safetensors file: {first_line(error)}") from error
    return None if text is None else ModelMetadata.from_json(text, path)


def write_weights(path: Path, weights: Mapping[str, Tensor], metadata: ModelMetadata) -> None:
    # Cloned, because safetensors refuses tied weights. Written by us, so that the file obeys the umask.
    tensors = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, metadata={METADATA_KEY: metadata.model_dump_json()}))
