"""The teacher, the student and the student alone, side by side."""

import tempfile
from pathlib import Path
from typing import Any

from parfocal.core.errors import first_line
from parfocal.core.io.files import writing
from parfocal.core.messages import log
from parfocal.core.metrics import Metric
from parfocal.core.seeding import borrowed_globals
from parfocal.exports.costs import latencies, size_on_disk
from parfocal.exports.writer import choose_opset, write_export
from parfocal.inference.source import ModelSource
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.teaching_record import Compared, Role


def compared(
    role: Role,
    source: ModelSource,
    run: RunFolder,
    estimate: Estimate | None,
    test: float | None,
    others: list[Compared],
) -> Compared:
    """A float network that is among the `others` is not timed again."""
    metadata = source.metadata
    own: dict[str, Any] = {"network": metadata.network, "size": metadata.preprocessing.size}
    alike = (one for one in others if own.items() <= vars(one).items() and metadata.quantization is None)
    milliseconds, megabytes = next(((one.milliseconds, one.megabytes) for one in alike), None) or _costs(source)
    model = source.file.relative_to(run.path).as_posix()
    return Compared(
        role=role, **own, model=model, estimate=estimate, test=test, milliseconds=milliseconds, megabytes=megabytes
    )


def clearly_beats(challenger: Estimate | None, holder: Estimate | None, metric: Metric, errors: int = 1) -> bool:
    """By more than so many standard errors of the holder's."""
    if challenger is None or holder is None or challenger.metric != holder.metric:
        return False
    return metric.sign * (challenger.value - holder.value) > errors * (holder.high - holder.low) / 4


def _costs(source: ModelSource) -> tuple[float | None, float | None]:
    metadata = source.metadata
    try:
        with writing("a trial export"), tempfile.TemporaryDirectory() as scratch, borrowed_globals(0):
            file = Path(scratch, "model.onnx")
            model = write_export(source.load_network(), metadata, file, choose_opset(None, metadata))
            return latencies([model], metadata.preprocessing.shape)[0], size_on_disk(file) / 1e6
    except Exception as error:  # a teacher need never be deployed
        log.warning(f"{metadata.network} is not timed, as it cannot be exported: {first_line(error)}")
        return None, None
