"""What a checkpoint holds, and finding one that is intact.

checkpoints/step-00000120/
    state.json          the format version, the counters, and the checksums of each file and of itself
    tensors/            PyTorch's distributed format: a safetensors file per process, each tensor with its offset
    centers/            a recognition run's class centres and their optimizer state, by ranges of classes
    model.safetensors   the run's best model at that moment, if there was one
    *.spare             copies of run.json and recipe.yaml, without which the run could not go on
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import HuggingFaceStorageReader

from parfocal.core.errors import BadInputError, first_line, some_of
from parfocal.core.io.files import read_text, read_versioned_json, write_json
from parfocal.core.messages import log
from parfocal.models.metadata import RUN_WEIGHTS
from parfocal.training.checkpoints.checksums import file_checksums, json_checksum
from parfocal.training.runs.folder import RunFolder, step_of

CHECKPOINT_VERSION = 1
TENSORS = "tensors"
_STATE = "state.json"
_CHECKED = ("step", "files", "values")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    values: dict[str, Any]

    @property
    def weights(self) -> Path:
        return self.path / RUN_WEIGHTS

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored: Any = self._reader().read_metadata().state_dict_metadata
        return {name: tuple(entry.size) for name, entry in stored.items()}

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Read these tensors in place: of a sharded one, just this process's part."""
        shapes = self.shapes()
        if wrong := [name for name, tensor in tensors.items() if shapes.get(name) != tuple(tensor.shape)]:
            raise BadInputError(f"The network has changed since {self.path} was saved; it lacks {some_of(wrong, 3)}.")
        with warnings.catch_warnings():  # PyTorch says this even when it is told that one process is meant
            warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
            dcp.load(tensors, storage_reader=self._reader(), no_dist=True)

    def _reader(self) -> HuggingFaceStorageReader:
        return HuggingFaceStorageReader(str(self.path / TENSORS))


def write_state(checkpoint: Path, step: int, checksums: Mapping[str, str], values: Mapping[str, Any]) -> None:
    state = dict(zip(_CHECKED, (step, dict(sorted(checksums.items())), values), strict=True))
    write_json(checkpoint / _STATE, {"version": CHECKPOINT_VERSION, "checksum": json_checksum(state), **state})


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that is intact."""
    damages: list[str] = []
    for path in reversed(folder.saved_checkpoints()):
        if isinstance(found := _checkpoint_or_damage(path), Checkpoint):
            for damage in damages:
                log.warning(f"The checkpoint {damage}. Going back to step {found.step:,}.")
            return found
        damages.append(f"{path} is damaged: {found.rstrip('.')}")
    if damages:
        raise BadInputError(
            f"Every checkpoint of the run is damaged. {some_of(damages, 3)}. Put back a copy, or start a new run with "
            f"-o; model.pretrained={folder.path} starts it from this run's model, if it has one."
        )
    return None


def _checkpoint_or_damage(path: Path) -> Checkpoint | str:
    try:
        text = read_text(path / _STATE)
        read_versioned_json(text, _STATE, newest=2**31)
    except BadInputError as error:
        return first_line(error)
    # A later format is refused, since passing it over would set a good checkpoint aside.
    state = read_versioned_json(text, path / _STATE, CHECKPOINT_VERSION)
    actual = json_checksum({key: state.get(key) for key in _CHECKED})
    if state.get("checksum", actual) != actual or not state.keys() >= {*_CHECKED} or state["step"] != step_of(path):
        return f"{_STATE} is not as it was written"
    try:
        differing = [name for name, crc in file_checksums(path, state["files"]).items() if crc != state["files"][name]]
    except OSError as error:
        return f"cannot read {error.filename or 'a file'}: {error.strerror}"
    if differing:
        return f"the checksum of {some_of(differing, 3)} is wrong"
    return Checkpoint(path, state["step"], state["values"])
