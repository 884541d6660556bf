"""`train`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Literal, overload

from parfocal.api.cross_validation import cross_validate
from parfocal.api.export import export
from parfocal.api.recipes import AnySource, recipe_from
from parfocal.api.report import report_if_wanted
from parfocal.api.results import DryRunResult, TrainResult
from parfocal.config.draft import Overrides
from parfocal.config.durations import in_seconds
from parfocal.config.loader import Source, is_run, run_of, source_name
from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError, DivergedError
from parfocal.core.io.files import user_path
from parfocal.core.messages import said_once
from parfocal.core.stopwatch import began
from parfocal.core.system.processes import is_main_process
from parfocal.distributed.process_group import ProcessGroup
from parfocal.exports.preflight import PlannedExports
from parfocal.inference.calibration import calibrate_if_wanted
from parfocal.inference.final_scores import with_test_scores
from parfocal.layout.devices import find_device
from parfocal.models.analysis.size import count_macs, count_parameters
from parfocal.semi_supervised.conclusion import with_students_estimate, with_students_row
from parfocal.semi_supervised.stages import with_pseudo_labels
from parfocal.training.job import TrainingJob
from parfocal.training.memory_retries import run_within_memory
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import RunRecord
from parfocal.training.runs.teaching_record import ALONE
from parfocal.training.setup.assembly import assemble

RUNS = Path("runs")
_MOST_CLASS_NAMES = 100_000
Output = str | os.PathLike[str] | None


@overload
def train(
    source: AnySource,
    overrides: Overrides = (),
    *,
    output: Output = None,
    resume: bool = False,
    dry_run: Literal[False] = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> TrainResult: ...
@overload
def train(
    source: AnySource,
    overrides: Overrides = (),
    *,
    output: Output = None,
    resume: bool = False,
    dry_run: Literal[True],
    overwrite: bool = False,
    trust_code: bool = False,
) -> DryRunResult: ...
def train(
    source: AnySource,
    overrides: Overrides = (),
    *,
    output: Output = None,
    resume: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> TrainResult | DryRunResult:
    """Train a model into the run folder `output`, by default `runs/` and the source's name.

    `source` is a data folder, a recipe file, a bundled recipe's name, a run folder, a recipe as a mapping, or a torch
    `Dataset`. `overrides` are `KEY=VALUE` texts, or dotted keys mapped to values, among which `data.val` may be a
    `Dataset` and `model.name` an `nn.Module`. With `resume`, the run in `output` goes on if there is one.
    With `dry_run`, the recipe is resolved and checked, and nothing is downloaded, trained or written.
    With `overwrite`, the exports and the report replace any file of their names. It never replaces a run.
    """
    start = began()
    if (
        resume
        and isinstance(source, str | os.PathLike)
        and not is_run(place := user_path(source))
        and is_run(RunFolder(place).teacher.path)
    ):
        raise BadInputError(f"{place} stopped before its student began. Repeat its first command, with --resume.")
    if output is None:
        named: Source = source if isinstance(source, str | os.PathLike) else {}
        output = (run_of(named) if resume else None) or RUNS / source_name(named)
    folder = user_path(output)
    stored = RunFolder(folder).read_record() if resume and is_run(folder) else None
    if stored and stored.status == "stopped" and isinstance(source, str | os.PathLike) and (run := run_of(source)):
        source = {"extends": run, "train": {"stop_at": None}}  # it has had the stop that its own recipe asks for
    stored_task = stored.task if stored else None
    recipe = recipe_from(source, overrides, trust_code=trust_code, stored_task=stored_task)
    (planned := PlannedExports(recipe, RunFolder(folder), overwrite)).check()
    if dry_run:
        return _dry_run(recipe, planned, trust_code)
    deadline = start + in_seconds(recipe.train.budget) if recipe.train.budget else None
    job = TrainingJob(recipe, RunFolder(folder), resume, trust_code, planned.rehearse, deadline)
    try:
        with said_once() if recipe.data.unlabelled else nullcontext():
            record = run_within_memory(with_pseudo_labels(job))
    except DivergedError:
        report_if_wanted(folder, recipe.execution.device, trust_code=True)
        raise
    record = _concluded(record, job)
    assert record.model is not None
    model = record.model
    exports = [
        export(folder, output=path, opset=opset, overwrite=overwrite, trust_code=True)
        for path, opset in (planned.opsets.items() if is_main_process() else ())
    ]
    report = None
    if recipe.log.report:
        report = report_if_wanted(folder, recipe.execution.device, trust_code=True, overwrite=overwrite)
    return TrainResult(
        folder,
        record.steps,
        model.metrics,
        record.skipped,
        record.status,
        model.step,
        model.weights,
        estimate=record.estimate,
        no_estimate=record.no_estimate,
        test=record.current_test.metrics if record.current_test else None,
        teaching=record.teaching,
        exports=exports,
        report=report,
        metric_info=record.all_metrics,
        metric=job.folder.read_recipe().evaluate.metric,
        task=record.task,
    )


def _concluded(record: RunRecord, job: TrainingJob) -> RunRecord:
    """With what needs the finished model: its calibration, the test scores, and the runs of the folds."""
    evaluate, is_taught = job.requested.evaluate, job.requested.data.unlabelled is not None
    if is_main_process():
        record = with_students_estimate(record, job.folder, job.requested) if is_taught else record
        calibrate_if_wanted(record, job.folder, job.requested)
        job.folder.amend(record := with_test_scores(record, job.folder, job.requested.execution))
    estimate = record.estimate
    if evaluate.folds and not evaluate.fold and record.status == "finished":
        crossed = cross_validate(record, job.folder, trust_code=job.trust_code)
        estimate = estimate if record.model and record.model.weights == ALONE else crossed  # which is of taught ones
    elif estimate is None and (tested := record.current_test) and (measured := tested.measurement):
        metric = job.folder.read_recipe().evaluate.metric
        estimate = measured.estimate(metric, f"{measured.samples:,} test images")
    if estimate is not None and is_main_process():
        job.folder.amend(record := record.model_copy(update={"estimate": estimate, "no_estimate": ""}))
    if is_taught and is_main_process():
        job.folder.amend(record := with_students_row(record, job.folder, job.requested))
    return record


def _dry_run(recipe: Recipe, planned: PlannedExports, trust_code: bool) -> DryRunResult:
    processes = recipe.execution.processes
    process_group = ProcessGroup(find_device(recipe.execution.device, processes), size=processes, host_size=processes)
    assembly = assemble(recipe, trust_code=trust_code, download=False, process_group=ProcessGroup(process_group.device))
    planned.rehearse(assembly)
    network, splits = assembly.task.network, assembly.splits
    return DryRunResult(
        recipe=assembly.recipe.as_tree(),
        steps=assembly.clock.total,
        parameters=count_parameters(network),
        macs=count_macs(network, assembly.metadata.preprocessing.shape),
        classes=len(assembly.classes),
        class_names=list(assembly.classes[:_MOST_CLASS_NAMES]),
        samples={"train": len(splits.train)}
        | ({name: len(images) for name, images in splits.val.items()} or {"val": 0})
        | {"test": len(splits.test or ())}
        | ({} if splits.unlabelled is None else {"unlabelled": len(splits.unlabelled)}),
        layout=str(assembly.layout(process_group)),
    )
