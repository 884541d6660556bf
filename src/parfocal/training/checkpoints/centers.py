"""Class centres in a checkpoint: safetensors files that each hold a range of classes, whoever wrote them."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from parfocal.core.errors import BadInputError
from parfocal.execution.centers.table import WEIGHT, CenterTable

_FOLDER = "centers"
_VALUES_PER_FILE = 1 << 21


def save_centers(table: CenterTable, checkpoint: Path) -> list[Path]:
    """Straight from the table, so training must wait for it. The files are not yet flushed to the disk."""
    folder, at_once = checkpoint / _FOLDER, max(1, _VALUES_PER_FILE // table.tensors[WEIGHT].shape[1])
    folder.mkdir(exist_ok=True)
    paths = []
    for start in range(0, len(table.classes), at_once):
        classes = table.classes[start : start + at_once]
        path = folder / f"{classes.start:010d}-{classes.stop:010d}.safetensors"
        try:
            save_file({key: tensor[start : start + at_once].cpu() for key, tensor in table.tensors.items()}, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        path.chmod(folder.stat().st_mode & 0o666)  # the library's own mode ignores the umask
        paths.append(path)
    return paths


def load_centers(table: CenterTable, checkpoint: Path) -> None:
    own, filled = table.classes, 0
    for path in (checkpoint / _FOLDER).glob("[0-9]*-[0-9]*.safetensors"):
        first, end = map(int, path.stem.split("-"))
        if shared := range(max(first, own.start), min(end, own.stop)):
            with safe_open(path, "pt") as file:
                for key, tensor in table.tensors.items():
                    rows = file.get_slice(key)[shared.start - first : shared.stop - first]
                    tensor[shared.start - own.start : shared.stop - own.start] = rows
            filled += len(shared)
    if filled != len(own):
        raise BadInputError(f"{checkpoint} lacks the centres of some of the classes {own.start} to {own.stop - 1}.")
