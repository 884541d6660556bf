"""One process's part in a training job, from the request to the finished run."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError, RunFailedError, some_of
from parfocal.core.io.files import WriteError, write_text, writing
from parfocal.core.messages import log
from parfocal.data.loader import Loader
from parfocal.data.splits.assignment import Seen
from parfocal.data.workers import workers_kept
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.executor import Executor
from parfocal.execution.out_of_memory import memory_explained
from parfocal.execution.runner import EvalLoader
from parfocal.layout.devices import device_name
from parfocal.models.analysis.size import count_parameters
from parfocal.training.budget import steps_within
from parfocal.training.checkpoints.writer import clear_after
from parfocal.training.host_checks import check_same_job, check_shared_folder
from parfocal.training.loop import run_loop
from parfocal.training.resume import StoredRun, assemble_continuation, check_restart, find_stored_run, for_restart
from parfocal.training.run import Run
from parfocal.training.runs.folder import RunFolder, step_of
from parfocal.training.runs.inventory import write_inventory
from parfocal.training.runs.pseudo_labels import PseudoLabels
from parfocal.training.runs.record import RunRecord, describe_environment, describe_splits, git
from parfocal.training.runs.stale_exports import retire_exports
from parfocal.training.setup.assembly import Assembly, assemble
from parfocal.training.start import Start, prepare
from parfocal.training.trackers.metrics_log import MetricsLog
from parfocal.training.trackers.services import Trackers, check_trackers


@dataclass(frozen=True)
class TrainingJob:
    requested: Recipe
    folder: RunFolder
    resume: bool
    trust_code: bool
    rehearse: Callable[[Assembly], None] | None = None
    """Refuses what would otherwise fail only after training."""
    deadline: float | None = None
    """When `train.budget` is spent, on the wall clock."""
    decided: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For a new run, by section: keys that the request leaves open, and that earlier work has settled."""
    seen: tuple[Seen, ...] | None = None
    """The images not to score, where the split must be that of another run."""

    def check(self, process_group: ProcessGroup) -> None:
        self._assemble(find_stored_run(self.folder, resume=self.resume)).layout(process_group)

    def __call__(self, process_group: ProcessGroup) -> RunRecord:
        try:
            return self._train(process_group)
        except WriteError as error:
            saved = self.folder.saved_checkpoints()
            kept = f" The checkpoint of step {step_of(saved[-1]):,} is kept." if saved else ""
            raise RunFailedError(
                f"{error}{kept} Make room, or make the folder writable, and go on with --resume."
            ) from error

    def _train(self, process_group: ProcessGroup) -> RunRecord:
        with ExitStack() as stack:
            stack.enter_context(workers_kept())
            # An existing run is locked before it is read; a new folder is made only once all is known to be good.
            existed = process_group.from_main(lambda: self._lock_existing(stack))
            stored = process_group.from_main(lambda: find_stored_run(self.folder, resume=self.resume))
            assembly = self._assemble(stored, process_group)
            layout = assembly.layout(process_group)
            stack.enter_context(memory_explained(layout))
            if process_group.size > process_group.host_size:
                check_same_job(assembly, layout, process_group)
                check_shared_folder(self.folder.path, process_group)
            exporting = process_group.from_main(partial(self._rehearsal, assembly))
            record = self._record(assembly, stored, process_group)
            process_group.from_main(lambda: self._claim(stack, record, assembly, stored, locked=existed))
            _introduce(assembly, stored)
            assembly.fill_caches()
            preprocessing, data = assembly.metadata.preprocessing, assembly.recipe.data
            loader = Loader.for_device(data.workers, process_group.device, process_group.host_size)
            eval_loader = EvalLoader(
                preprocessing, preprocessing, loader, layout.micro_batch, max_unreadable=data.max_unreadable
            )
            start = Start() if stored else prepare(assembly, eval_loader, process_group)
            if stored is None:
                record.head, record.head_per_class = start.head_details, start.head_per_class
                record.suspects, record.learning_curve = start.suspects, start.learning_curve
            mesh = Mesh(process_group, layout)
            if stored is None and self.deadline is not None:
                assembly = assembly.with_steps(steps_within(self.deadline - exporting, assembly, mesh, eval_loader))
                record.total_steps = assembly.clock.total
                process_group.from_main(lambda: self.folder.write_start(record, assembly.recipe))
            if steps := assembly.clock.total:
                device = device_name(process_group.device)
                log.info(f"Training for {steps:,} steps of {layout.batch_size} images, on {device} ({layout}).")
            metrics_log = self._metrics_log(stack, assembly.recipe, record, stored) if process_group.is_main else None
            executor = Executor(assembly.task, assembly.profile, assembly.optimization, mesh, assembly.recipe.seed)
            run = Run(assembly, executor, eval_loader, self.folder, record, metrics_log, start)
            try:
                if stored is not None:
                    run.restore(stored.checkpoint)
                elif assembly.recipe.evaluate.at_start:
                    run.evaluate()
                if start.was_prepared or (stored is None and self.deadline):  # neither is to be repeated
                    run.save()
                run_loop(run)
            except Exception as error:
                run.abandon(error)
                raise
            if record.skipped:
                log.warning(f"{len(record.skipped):,} images could not be read: {some_of(record.skipped)}.")
            return record

    def _rehearsal(self, assembly: Assembly) -> float:
        """The seconds that it takes, as it will again at the end."""
        start = time.monotonic()
        if self.rehearse:
            self.rehearse(assembly)
        return time.monotonic() - start

    def _metrics_log(self, stack: ExitStack, recipe: Recipe, record: RunRecord, stored: StoredRun | None) -> MetricsLog:
        trackers = Trackers(self.folder, recipe)
        stack.callback(lambda: trackers.end("failed" if record.status == "running" else record.status))
        step = stored.checkpoint.step if stored else None
        return MetricsLog(self.folder, step, tensorboard=recipe.log.tensorboard, trackers=trackers)

    def _assemble(self, stored: StoredRun | None, process_group: ProcessGroup | None = None) -> Assembly:
        check_trackers(self.requested.log)
        if stored is not None:
            return assemble_continuation(self.requested, stored, trust_code=self.trust_code)
        pseudo_labels = PseudoLabels.read(self.folder.pseudo_labels) if self.requested.data.unlabelled else None
        assembly = assemble(
            for_restart(self.requested.changed(**self.decided), self.folder),
            trust_code=self.trust_code,
            process_group=process_group,
            deadline=self.deadline,
            seen=self.seen,
            pseudo_labels=pseudo_labels,
        )
        if (
            pseudo_labels
            and (images := assembly.splits.unlabelled)
            and images.fingerprint() != pseudo_labels.about.source
        ):
            raise BadInputError(
                f"The images of {images.origin} have changed since the teacher labelled them. "
                "The first command with --resume labels them again."
            )
        return assembly

    def _lock_existing(self, stack: ExitStack) -> bool:
        self.folder.check_usable(resume=self.resume)
        if exists := self.folder.record.exists():
            stack.enter_context(self.folder.locked())
        return exists

    def _claim(
        self, stack: ExitStack, record: RunRecord, assembly: Assembly, stored: StoredRun | None, *, locked: bool
    ) -> None:
        if not locked:
            stack.enter_context(self.folder.locked())
            self.folder.check_usable(resume=False)  # another process may have come and gone meanwhile
        if stored is not None:
            clear_after(self.folder, stored.checkpoint.step)
        elif self.folder.weights.exists():  # of an attempt that left no checkpoint
            check_restart(self.folder, assembly)
            retire_exports(self.folder)
            with writing(self.folder.weights):
                self.folder.weights.unlink()
        self.folder.write_start(record, assembly.recipe)
        if stored is None:
            write_inventory(self.folder.inventory, assembly.splits)
        if (assignment := assembly.splits.assignment) is not None and (
            stored is None or not self.folder.assignment.exists()
        ):
            assignment.write(self.folder.assignment)
        if assembly.recipe.log.git_diff and not record.steps and (changes := git("diff", "HEAD")) is not None:
            write_text(self.folder.diff, changes)

    def _record(self, assembly: Assembly, stored: StoredRun | None, process_group: ProcessGroup) -> RunRecord:
        if stored is not None:
            return stored.record.model_copy(update={"total_steps": assembly.clock.total})
        return RunRecord(
            total_steps=assembly.clock.total,
            classes=assembly.metadata.classes,
            preprocessing=assembly.metadata.preprocessing,
            data=describe_splits(assembly.splits),
            teacher=assembly.teacher() if assembly.teacher else None,
            search=assembly.search,
            metrics=dict(assembly.task.metric_info),
            environment=describe_environment(process_group) if process_group.is_main else {},
            requested=self.requested.as_tree(),
        )


def _introduce(assembly: Assembly, stored: StoredRun | None) -> None:
    parameters, (height, width) = count_parameters(assembly.task.network), assembly.metadata.preprocessing.size
    log.info(
        f"The network is {assembly.recipe.model.name}, with {parameters:,} parameters, for {height}×{width} pixels."
    )
    if unused := sorted(assembly.profile.unused):
        log.warning(
            f"These parameters are not trained, as the output for a blank image ignores them: {some_of(unused, 3)}."
        )
    if stored is not None:
        log.info(f"Resuming from step {stored.checkpoint.step:,}.")
