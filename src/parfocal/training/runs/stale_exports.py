"""Exports in a run folder go out of the way when the run gets other weights."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from parfocal.config.loader import is_run
from parfocal.core.errors import some_of
from parfocal.core.io.export_files import CARD, CONFIG, ONNX, beside_export
from parfocal.core.io.files import writing
from parfocal.core.io.provenance import FileStatus, checksum, has_mark, read_seal, status_of
from parfocal.core.messages import log
from parfocal.models.metadata import RUN_WEIGHTS
from parfocal.training.runs.folder import RunFolder

_EARLIER = "earlier"


def retire_exports(folder: RunFolder) -> None:
    """Call it before the run's weights are replaced, so that no kill leaves their exports beside newer ones."""
    exports = list(_exports(folder))
    files = {file: status_of(file, export) for export in exports for file in _files_of(export, folder)}
    ours = {file: status for file, status in files.items() if status not in (FileStatus.ABSENT, FileStatus.FOREIGN)}
    edited = [
        file
        for file, status in ours.items()
        if status is FileStatus.CHANGED or (status is FileStatus.UNPROVEN and file.name == CARD)
    ]
    if edited:
        log.warning(f"These are of the run's earlier weights, and stay as they may hold your edits: {some_of(edited)}.")
    if not (moving := [file for file in ours if file not in edited]):
        return
    places = (folder.path / _EARLIER / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    with writing(place):
        for file in moving:
            (target := place / file.relative_to(folder.path)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    names = [file.relative_to(folder.path) for file in moving if file in exports]
    log.info(f"The run has new weights, so the exports of the earlier ones are now in {place}: {some_of(names)}.")


def _exports(folder: RunFolder) -> Iterator[Path]:
    places = [folder.path, *(path for path in folder.path.glob("*/") if not (path.is_symlink() or is_run(path)))]
    found = [
        file
        for place in places
        for kind in ("onnx", "pt2", "xml", "tflite")
        for file in sorted(place.glob(f"*.{kind}"))
    ]
    weights = checksum(folder.weights) if found and folder.weights.is_file() else None
    for file in found:
        if not file.parent.name.startswith(".partial-") and has_mark(file):
            seal = read_seal(file)  # an earlier release's has none, and is taken for this run's
            if seal is None or weights in (None, seal.source):
                yield file


def _files_of(export: Path, folder: RunFolder) -> list[Path]:
    """The export comes last, as it is what a second attempt looks for."""
    is_model_folder = export.name == ONNX and export.parent != folder.path and has_mark(export.with_name(RUN_WEIGHTS))
    names = [*beside_export(export), *(CARD, CONFIG, RUN_WEIGHTS) * is_model_folder]
    return [*map(export.with_name, names), export]
