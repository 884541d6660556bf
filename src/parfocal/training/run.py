"""A run in progress: what the loop's steps do to the executor and to the run folder."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from parfocal.core.contracts import TRAINED, Batch, Scores
from parfocal.core.errors import BadInputError, DivergedError, ParfocalError, some_of
from parfocal.core.io.files import copy_file
from parfocal.core.messages import log
from parfocal.data.decode.unreadable import check_unreadable
from parfocal.data.splits.assignment import VAL
from parfocal.execution import state
from parfocal.execution.executor import Executor
from parfocal.execution.runner import EvalLoader
from parfocal.execution.step_metrics import Reading
from parfocal.models.weights.stored import write_weights
from parfocal.training.best_model import Selection, candidate
from parfocal.training.checkpoints.centers import load_centers
from parfocal.training.checkpoints.reader import Checkpoint
from parfocal.training.checkpoints.writer import CheckpointWriter
from parfocal.training.estimate.evidence import Evidence
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import RunRecord, Status
from parfocal.training.runs.stale_exports import retire_exports
from parfocal.training.setup.assembly import Assembly
from parfocal.training.start import Start
from parfocal.training.throughput import Throughput
from parfocal.training.trackers.metrics_log import MetricsLog
from parfocal.training.triggers import Triggers

_SECONDS_FOR_LAST_SAVE = 10
_WEIGHTS = {TRAINED: "the latest weights", "ema": "their moving average"}


class Run:
    """Every process has one and calls the same methods; only the main one writes, and only it has a `metrics_log`."""

    def __init__(
        self,
        assembly: Assembly,
        executor: Executor,
        eval_loader: EvalLoader,
        folder: RunFolder,
        record: RunRecord,
        metrics_log: MetricsLog | None,
        start: Start,
    ) -> None:
        self._assembly, self._executor, self._eval_loader, self._folder = assembly, executor, eval_loader, folder
        self._recipe, self._metrics_log, self.record = assembly.recipe, metrics_log, record
        self.process_group, self.triggers = executor.mesh.process_group, Triggers.of(assembly.recipe, assembly.clock)
        self.step, self._logged_loss, self._pace = 0, math.nan, ""
        eval_loader.cached.update({id(one): assembly.cached_in_memory(one) for one in assembly.splits.val.values()})
        self._replaced: set[str] = set()
        self._ends_as_before = False
        self._owed_line: Callable[[], None] | None = None
        self.saved_at: int | None = None
        self._selection, self._throughput = (
            Selection(evidence=Evidence(head=start.head)),
            Throughput(self.process_group),
        )
        self._familiar_at_start = start.familiar
        self._centers = executor.centers.table if executor.centers else None
        self._checkpoints = CheckpointWriter(folder, self.process_group, assembly.recipe.checkpoint.keep)

    @property
    def has_given_up(self) -> bool:
        return self._selection.has_given_up(self._recipe.train.early_stopping)

    @property
    def owes_evaluation(self) -> bool:
        """It was stopped in the middle of one."""
        return self.step > 0 and self.triggers.evaluates(self.step) and self._selection.evaluated_at != self.step

    @property
    def note(self) -> str:
        """For the progress line. An accelerator is not asked for its latest loss, and logs many times a minute."""
        loss = self._executor.latest_loss if self._executor.reads_each_step else self._logged_loss
        return "  ".join(filter(None, [f"loss {loss:.4f}" * math.isfinite(loss), self._pace]))

    def restore(self, checkpoint: Checkpoint) -> None:
        state.load_state(self._executor, checkpoint.values["executor"], checkpoint.shapes(), checkpoint.fill)
        if self._centers is not None:
            load_centers(self._centers, checkpoint.path)
        self.step = self.saved_at = checkpoint.step
        self._selection = Selection.model_validate(checkpoint.values["standing"])
        self._eval_loader.skipped.update(checkpoint.values["skipped"])
        if (best := self._selection.best) and not self._selection.evidence.looks:
            for images in islice(self._assembly.splits.val.values(), 1):  # a checkpoint of a run of version 1
                scores = Scores(best.metrics, len(images), details={"per_class": best.per_class})
                self._selection.evidence.observe(
                    scores, str(best.chosen_by), self._assembly.metric, images, step=best.step, is_best=True
                )
        self._ends_as_before = self.step == self.record.steps and (self.has_given_up or self.step >= self.triggers.stop)
        if self.process_group.is_main and self._selection.best is not None:
            is_same = self._selection.best == self.record.model and self._folder.weights.exists()
            # A checkpoint's weights are not yet calibrated, so they differ from those that were exported.
            if not self._ends_as_before and (not is_same or self._recipe.evaluate.calibrate is True):
                retire_exports(self._folder)
            if not (self._ends_as_before and is_same and self._recipe.evaluate.calibrate is True):
                copy_file(checkpoint.weights, self._folder.weights)
        self._write_record("running")

    def batches(self, steps: range) -> Generator[Batch]:
        return self._throughput.timed(
            self._executor.batches(partial(self._assembly.load, self._eval_loader.loader), steps)
        )

    def train_step(self, batch: Batch) -> None:
        self._executor.step(batch)
        self._finish_logging()
        self.step += 1
        self._replaced.update(batch.skipped)
        if new := sorted(set(batch.skipped) - self._eval_loader.skipped):
            log.warning(f"Cannot read {some_of(new)}; other images take their place.")
            self._eval_loader.skipped.update(new)

    def log(self) -> None:
        """On an accelerator the line is written once the next step is queued, so that the device never runs dry."""
        self._owed_line = partial(self._log, self._executor.ask(), self._throughput.take(self._recipe.train.batch))
        if self._executor.reads_each_step:
            self._finish_logging()
        self._check_unreadable()

    def _finish_logging(self) -> None:
        owed, self._owed_line = self._owed_line, None
        if owed is not None:
            owed()

    def _log(self, read: Callable[[], Reading], throughput: dict[str, float]) -> None:
        reading = read()
        metrics = {
            "epoch": self.step / self._assembly.clock.epoch,
            **reading.means,
            "lr": self._assembly.optimization.lr(self.step - 1),
            **throughput,
        }
        if is_scaled := self._executor.mesh.layout.precision.name == "fp16":
            metrics["loss_scale"] = reading.loss_scale
        if reading.skipped:
            metrics["skipped_updates"] = reading.skipped
            if not is_scaled:
                log.warning(
                    f"Steps up to {self.step:,} that were skipped, as their result was not finite: {reading.skipped:,}."
                )
        if self._metrics_log is not None:
            self._metrics_log.step(self.step, metrics)
        for warning in self._assembly.task.warnings(self.step, reading.means):
            log.warning(warning)
        if not reading.failing:
            self._checkpoints.confirm()
        self._logged_loss, self._pace = metrics.get("loss", math.nan), Throughput.text(throughput)

    def evaluate(self, check_stop: Callable[[], None] | None = None) -> None:
        """Score each candidate, and deploy the best if it beats all before it. `check_stop` may raise."""
        task, metric = self._assembly.task, self._assembly.metric
        self._finish_logging()
        with self._throughput.paused():
            scores = [self._scores(name, check_stop) for name in task.candidates]
            candidates = [
                candidate(self.step, *pair, task.metric) for pair in zip(task.candidates, scores, strict=True)
            ]
            best = self._selection.consider(candidates, metric, self._recipe.train.early_stopping)
            for name, images in islice(self._assembly.splits.val.items(), 1):
                for one, own in zip(candidates, scores, strict=True):
                    self._selection.evidence.observe(
                        own[name], task.metric, metric, images, step=self.step, is_best=one is best
                    )
            if best:
                tensors = state.network_tensors(self._executor, best.weights)
                weights = state.gathered(self._executor, {n: t for n, t in tensors.items() if task.is_deployed(n)})
                self._checkpoints.wait()
                if self.process_group.is_main:
                    if not self._ends_as_before:
                        retire_exports(self._folder)
                    metadata = self._assembly.metadata.with_scores(best.model_dump())
                    familiar = None if self.step else self._familiar_at_start
                    write_weights(self._folder.weights, weights, metadata.model_copy(update={"familiar": familiar}))
                self._write_record("running")

    def save(self) -> None:
        self._finish_logging()
        # While steps are failing, the last good checkpoint must not make way for this state.
        if self.saved_at != self.step and self._executor.is_healthy():
            with self._throughput.paused():
                values = {
                    "executor": state.state_values(self._executor),
                    "standing": self._selection.model_dump(),
                    "skipped": self._eval_loader.skipped_by(self.process_group),
                }
                self._checkpoints.save(self.step, state.state_tensors(self._executor), values, self._centers)
            self.saved_at, self.triggers.last_save = self.step, time.monotonic()

    def finish(self, check_stop: Callable[[], None] | None = None) -> None:
        is_over = self.step >= self.triggers.total or self.has_given_up
        self._finish_logging()
        self._executor.check_health(failures_allowed=0)
        self.save()
        # After the save, so that a run that is stopped and resumed still picks the model of one that never stopped.
        if self._selection.evaluated_at != self.step:
            self.evaluate(check_stop)
        if is_over and self.step and (best := self._selection.best) and best.step == 0:
            log.warning(
                "The training steps brought no gain on the validation images, so the model is that from before them."
            )
        if self.has_given_up and is_over:
            log.info(f"Stopped early: {self._selection.without_gain} evaluations in a row brought no gain.")
        self.end("finished" if is_over else "stopped")
        if advice := self._throughput.advice(self._eval_loader.loader.workers, is_cached=bool(self._recipe.data.cache)):
            log.warning(advice)

    def end(self, status: Status) -> None:
        self._checkpoints.wait()
        self._checkpoints.confirm()
        self.record.skipped = self._eval_loader.skipped_by(self.process_group)
        self._write_record(status)

    def abandon(self, error: Exception) -> None:
        """After a failure, when the other processes may be gone: keep what there is, and ask them nothing."""
        with suppress(Exception):
            self._checkpoints.wait(patience=_SECONDS_FOR_LAST_SAVE if self.process_group.size > 1 else None)
            if isinstance(error, DivergedError):
                self._checkpoints.withdraw(error.step)
        with suppress(ParfocalError):
            self._write_record("failed")

    def _check_unreadable(self) -> None:
        try:
            replaced = set().union(*self.process_group.gather(self._replaced))
            check_unreadable(replaced, self._assembly.splits.train.distinct_images, self._recipe.data.max_unreadable)
        except BadInputError:
            self.save()
            raise

    def _scores(self, weights: str, check_stop: Callable[[], None] | None) -> dict[str, Scores]:
        scores = {}
        for name, images in self._assembly.splits.val.items():
            runner = self._executor.runner(weights, replace(self._eval_loader, check_stop=check_stop))
            scores[name] = result = self._assembly.task.evaluate(runner, images, "evaluating")
            log.info(self._announcement(name, weights, result, len(images)))
            if self.step == 0:
                self._selection.at_start[name] = result.metrics[self._assembly.task.metric]
            if self._metrics_log is not None:
                self._metrics_log.evaluation(self.step, name, weights, result)
        return scores

    def _announcement(self, data: str, weights: str, scores: Scores, images: int) -> str:
        metric, name, sets = self._assembly.metric, self._assembly.task.metric, self._assembly.splits.val
        which = "validation images" if len(sets) == 1 else f"images of {data}"
        at_start = self._selection.at_start.get(data) if self.step else None
        remarks = [
            _WEIGHTS.get(weights, f"the {weights} weights") * (len(self._assembly.task.candidates) > 1),
            "" if at_start is None else f"{metric.text(at_start)} before training",
            "" if scores.loss is None else f"loss {scores.loss:.4f}",
            f"{images - scores.samples:,} unreadable" * (scores.samples < images),
        ]
        said = ", ".join(filter(None, remarks))
        value = metric.text(scores.metrics.get(name, math.nan))
        when = f"Step {self.step:,}: " if self.step else "Before training: " * bool(self.triggers.total)
        return f"{when}{metric.title} {value} on {scores.samples:,} {which}" + f" ({said})" * bool(said)

    def _write_record(self, status: Status) -> None:
        self.record.status, self.record.steps, self.record.model = status, self.step, self._selection.best
        self.record.estimate, self.record.no_estimate = self._estimate()
        if self.process_group.is_main:
            self.record.write(self._folder.record)

    def _estimate(self) -> tuple[Estimate | None, str]:
        """Or why there is none."""
        splits, best = self._assembly.splits, self._selection.best
        if self._recipe.evaluate.folds and not self._recipe.evaluate.fold:
            return None, "the folds have not all been trained"
        if leak := splits.leak(VAL + next(iter(splits.val), "")):
            return None, leak
        source = "held-out images" if isinstance(self._recipe.data.val, float) else "validation images"
        name, metric = self._assembly.task.metric, self._assembly.metric
        estimate = self._selection.evidence.estimate(name, metric, best.step, source) if best else None
        if estimate and splits.val and self._assembly.metadata.classes and (lacking := splits.unscored_classes()):
            estimate = replace(estimate, method=f"{estimate.method}; it says nothing of {some_of(lacking)}")
        if estimate and splits.assignment is None:
            estimate = replace(estimate, method=f"{estimate.method}; an earlier release split them, ignoring groups")
        return estimate, "" if estimate or splits.val else "the run has no validation data"
