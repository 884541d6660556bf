"""Jobs for real processes. Starting them takes seconds, so one start runs many cases."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from parfocal import BadInputError
from parfocal.alignment.job import AlignmentJob
from parfocal.config.loader import load_recipe
from parfocal.distributed.launcher import launch
from parfocal.distributed.process_group import alone
from parfocal.distributed.shards import local
from parfocal.execution.centers.softmax import SplitSoftmax
from parfocal.execution.centers.step import SplitCenters
from parfocal.execution.executor import Executor
from parfocal.execution.state import gathered_rows, state_tensors
from parfocal.execution.update import optimizer_step
from parfocal.execution.update.optimizer_step import OptimizerStep
from parfocal.execution.update.running_means import RunningMeans
from parfocal.execution.update.running_statistics import RunningStatistics
from parfocal.layout.precision import DTYPES
from parfocal.training import host_checks
from parfocal.training.job import TrainingJob
from parfocal.training.run import Run
from parfocal.training.runs.folder import RunFolder

from support import Bench


def on_ranks(processes, jobs, device="cpu"):
    """Run each of the named jobs on all the processes, and give the main one's results by name."""
    if processes > 1:
        return launch(partial(_each, jobs), processes, device)
    with alone(device) as process_group:
        return _each(jobs, process_group)


def _each(jobs, process_group):
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = job(process_group)
        except Exception as error:
            raise RuntimeError(f"in the case {name!r}") from error
    return results


@dataclass
class Align:
    overrides: dict
    fault: str | None = None
    updates: int = 2

    def __call__(self, process_group):
        with ExitStack() as stack:
            if self.fault:
                owner, name, broken = FAULTS[self.fault]
                original = getattr(owner, name)
                stack.enter_context(mock.patch.object(owner, name, lambda *a, **k: broken(original, *a, **k)))
            return AlignmentJob(load_recipe("synthetic", self.overrides), self.updates)(process_group)


def align_in_fp64(overrides, process_group):
    with mock.patch("parfocal.alignment.job._may_be_rounding", return_value=True):
        return Align(overrides, updates=1)(process_group)


def _dropped_stage(backward, executor, batch):
    pending = backward(executor, batch)
    if executor.mesh.is_first:
        executor.optimizer_step.discard_gradients()
    return pending


def _norm_of_own_stage(measure, *args):
    with mock.patch.object(optimizer_step, "summed", lambda tensor, group: tensor):
        return measure(*args)


def _moved_twice(commit, statistics, finite):
    with mock.patch.object(statistics, "_shares", 1.9 * statistics._shares):
        commit(statistics, finite)


def _teacher_moved_early(loss, executor, batch, outputs, rows):
    if rows.start:
        executor._ema_models[0].move(batch.step, None)
    return loss(executor, batch, outputs, rows)


def _centre_moved_early(loss, executor, batch, outputs, rows):
    total = loss(executor, batch, outputs, rows)
    if not rows.start:
        executor.task_state["center"].lerp_(outputs[-1][0].mean(0), 0.1)
    return total


def _last_micro_batch_only(gradient, softmax, *args):
    first = softmax._scored[0]
    softmax._scored[0] = replace(first, true_slopes=first.true_slopes * (len(softmax._scored) == 1))
    return gradient(softmax, *args)


def _ranges_moved_twice(commit, means, finite):
    means._proposed = [(value, value.lerp(proposed, 1.5)) for value, proposed in means._proposed]
    commit(means, finite)


FAULTS = {
    "ranges moved twice": (RunningMeans, "commit", _ranges_moved_twice),
    "centres that never move": (SplitCenters, "step", lambda *_: None),
    "a centre gradient from one micro-batch": (SplitSoftmax, "gradient", _last_micro_batch_only),
    "a teacher moved per micro-batch": (Executor, "_loss", _teacher_moved_early),
    "a centre moved per micro-batch": (Executor, "_loss", _centre_moved_early),
    "no division by the micro-batch count": (
        Executor,
        "_loss",
        lambda loss, self, *args: loss(self, *args) * len(self._layout.micro_batches(0)),
    ),
    "a 5 % scale error": (Executor, "_loss", lambda loss, *args: loss(*args) * 1.05),
    "a scale error at one precision": (
        Executor,
        "_loss",
        lambda loss, self, batch, outputs, rows: (
            loss(self, batch, outputs, rows)
            * (1.2 if outputs[0][0].dtype == DTYPES[self._layout.settings.precision] else 1)
        ),
    ),
    "a lost micro-batch": (Executor, "_loss", lambda loss, *args: loss(*args) * (args[-1].start > 0)),
    "a dropped stage": (Executor, "backward", _dropped_stage),
    "a missing unscale": (OptimizerStep, "measure", lambda measure, self, _: measure(self, 1.0)),
    "clipping per stage": (OptimizerStep, "measure", _norm_of_own_stage),
    "statistics moved twice": (RunningStatistics, "commit", _moved_twice),
    "a step that changes nothing": (OptimizerStep, "step", lambda *_: None),
    "masks by place in the micro-batch": (
        Executor,
        "_forward",
        lambda forward, self, step, inputs, rows: forward(self, step, inputs, range(len(rows))),
    ),
}


def held_values(overrides):
    return partial(_held_values, overrides)


def _held_values(overrides, process_group):
    """How many values of weights and optimizer state each rank has after a step."""
    bench = Bench(overrides, process_group)
    bench.executor.step(bench.batch(0))
    return process_group.gather(
        sum(local(t).numel() for name, t in state_tensors(bench.executor).items() if "/step" not in name)
    )


def overflow_on_last_rank(overrides):
    return partial(_overflow_on_last_rank, overrides)


def _overflow_on_last_rank(overrides, process_group):
    bench = Bench(overrides, process_group)
    executor = bench.executor
    executor.step(bench.batch(0))
    before = {name: local(tensor).clone() for name, tensor in state_tensors(executor).items()}
    if (
        process_group.rank == process_group.size - 1
    ):  # in a pipeline, the gradient of this one bias reaches no other stage
        bench.network.head.register_forward_hook(lambda head, _, logits: logits + _Overflow.apply(head.bias))
    executor.step(bench.batch(1))
    same = all(torch.equal(local(tensor), before[name]) for name, tensor in state_tensors(executor).items())
    return process_group.gather(("unchanged" if same else "moved", float(executor.scaler.scale)))


class _Overflow(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: tensor * 0)
    backward = staticmethod(lambda _, gradient: torch.full_like(gradient, torch.inf))


def as_two_hosts(photos, overrides, second_host, process_group):
    """What training says when the second rank, on a host of its own, has other settings or another folder."""
    settings = overrides | (second_host if process_group.rank else {})
    folder = RunFolder(Path(settings.pop("output")))
    job = TrainingJob(load_recipe(photos, settings), folder, resume=False, trust_code=False)
    with mock.patch.object(host_checks, "_SECONDS_FOR_FILES_TO_SHOW", 0.5), pytest.raises(BadInputError) as refusal:
        job(replace(process_group, host_size=1))
    return str(refusal.value)


def train_on(overrides, folder, process_group):
    """Train or resume, and give all the centres that the ranks hold at the end."""
    with mock.patch.object(Run, "finish", autospec=True, side_effect=Run.finish) as finish:
        TrainingJob(load_recipe("synthetic", overrides), RunFolder(Path(folder)), resume=True, trust_code=False)(
            process_group
        )
    executor = finish.call_args.args[0]._executor
    return gathered_rows(executor, executor.centers.table.tensors)


def train_in_parts(overrides, folder, stops, process_group):
    for stop in stops:
        recipe = load_recipe("synthetic", overrides | {"train.stop_at": stop})
        TrainingJob(recipe, RunFolder(folder), resume=True, trust_code=False)(process_group)
