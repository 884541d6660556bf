"""If the automatic layout does not fit after all, going on from the last checkpoint with one that needs less."""

import gc
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from parfocal.config.sections.fields import autos
from parfocal.core.errors import RunFailedError
from parfocal.core.messages import log
from parfocal.core.system.processes import is_main_process, launched_by_torchrun, torchrun_size
from parfocal.distributed.launcher import run_job
from parfocal.execution.out_of_memory import DeviceFullError
from parfocal.training.job import TrainingJob
from parfocal.training.runs.record import RunRecord


def run_within_memory(job: TrainingJob) -> RunRecord:
    asked = job.requested.execution
    if launched_by_torchrun() and job.resume and (remedy := autos(asked, **_noted(job))):
        job = _with_remedy(job, remedy)
    while True:
        try:
            return run_job(job, job.requested.execution, job.check)
        except DeviceFullError as error:
            if not (remedy := error.remedy(asked) or {}):
                raise
            if launched_by_torchrun():  # the other ranks wait in a collective, and only a restart frees them
                _note(job, remedy)
                raise RunFailedError(
                    f"The device ran out of memory. The next start with --resume, such as one of torchrun's "
                    f"--max-restarts, goes on with {_as_overrides(remedy)}."
                ) from error
        job = _with_remedy(job, remedy)
        gc.collect()  # the failed step's tensors


def _with_remedy(job: TrainingJob, remedy: dict[str, Any]) -> TrainingJob:
    if is_main_process():
        log.warning(f"The device ran out of memory. Going on with {_as_overrides(remedy)}.")
    return replace(job, requested=job.requested.changed(execution=remedy), resume=True)


def _as_overrides(remedy: dict[str, Any]) -> str:
    return " ".join(f"execution.{key}={json.dumps(value)}" for key, value in remedy.items())


def _note(job: TrainingJob, remedy: dict[str, Any]) -> None:
    """Appended, as several ranks may fail at once."""
    with suppress(OSError), job.folder.remedies.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"processes": torchrun_size(), "execution": remedy}) + "\n")


def _noted(job: TrainingJob) -> dict[str, Any]:
    """Another number of processes has other shares of the batch, and starts afresh."""
    remedy: dict[str, Any] = {}
    for line in job.folder.remedies.read_bytes().splitlines() if job.folder.remedies.is_file() else ():
        with suppress(ValueError):  # cut short by a kill
            note = json.loads(line)
            remedy |= note["execution"] if note["processes"] == torchrun_size() else {}
    return remedy
