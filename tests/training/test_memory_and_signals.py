"""A device that is too small or must not be kept waiting, and a signal in the middle of long work."""

import json
import signal
from pathlib import Path

import pytest
import torch

import parfocal
from parfocal import Interrupted, RunFailedError
from parfocal.execution.executor import Executor
from parfocal.execution.network.placement import PlacedNetwork

from support import (
    TINY_CNN,
    TINY_VIT,
    as_arguments,
    assert_identical,
    last_state,
    logged,
    start_command,
    wait_until,
    worst_error,
)
from support.faults import timeless

SHORT = {"train.steps": 4, "optimizer.name": "sgd", "checkpoint.every": 2}


def with_room_for(monkeypatch, fits):
    forward = Executor._forward

    def limited(executor, step, inputs, rows):
        if not fits(executor.mesh.layout, step):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(executor, step, inputs, rows)

    monkeypatch.setattr(Executor, "_forward", limited)


@pytest.mark.parametrize("from_step", [0, 3])
def test_an_automatic_micro_batch_is_halved_until_it_fits(photos, monkeypatch, messages, from_step):
    parfocal.train(photos, TINY_VIT | SHORT, output="roomy")
    with_room_for(monkeypatch, lambda layout, step: layout.micro_batch <= 2 or step < from_step)
    assert parfocal.train(photos, TINY_VIT | SHORT, output="tight").status == "finished"
    assert [message[-14:] for message in messages if "out of memory" in message] == ["micro_batch=4.", "micro_batch=2."]
    assert worst_error(last_state("tight"), last_state("roomy")) < 1e-4


def test_one_norm_group_is_recomputed_and_a_users_own_choice_stays(photos, monkeypatch):
    with_room_for(monkeypatch, lambda layout, _: layout.recomputed)
    assert parfocal.train(photos, TINY_CNN | SHORT, output="recomputed").status == "finished"
    with pytest.raises(RunFailedError, match=r"micro-batches of 8\. Set execution.recompute=true"):
        parfocal.train(photos, TINY_CNN | SHORT | {"execution.recompute": False}, output="own")
    with_room_for(monkeypatch, lambda *_: False)
    with pytest.raises(RunFailedError, match=r"lower train\.norm_batch"):
        parfocal.train(photos, TINY_CNN | SHORT, output="hopeless")


@pytest.mark.parametrize("evaluation", [1, 2])
def test_a_long_evaluation_is_given_up_at_a_signal_and_made_up_for(photos, monkeypatch, evaluation):
    settings = TINY_CNN | SHORT | {"evaluate.every": 2, "data.workers": 0}
    whole = parfocal.train(photos, settings, output="whole")
    infer, batches = PlacedNetwork.infer, []

    def signalled(*arguments):
        batches.append(None)
        if len(batches) == 2 * evaluation - 1:  # the first of its two
            signal.raise_signal(signal.SIGTERM)
        return infer(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("parfocal.training.stop_signal._SECONDS_TO_FINISH", 0)
        patch.setattr(PlacedNetwork, "infer", signalled)
        with pytest.raises(Interrupted, match=f"saved step {2 * evaluation}"):
            parfocal.train(photos, settings, output="parts")
    assert (len(batches), json.loads(Path("parts/run.json").read_text())["status"]) == (
        2 * evaluation - 1,
        "interrupted",
    )
    resumed = parfocal.train(photos, settings, output="parts", resume=True)
    assert (resumed.metrics, logged("parts", "eval")) == (whole.metrics, logged("whole", "eval"))
    assert_identical(last_state("parts"), last_state("whole"))


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_ends_a_head_fit_at_once_and_a_resume_starts_over(photos, number, processes):
    settings = TINY_CNN | SHORT | {"classify.fit_head": True, "custom_task": "support.user_code:SlowToPrepare"}
    Path("gate").touch()
    process = start_command("train", photos, *as_arguments(settings), f"execution.processes={processes}", "-o", "run")
    wait_until(Path("fitting").exists)
    process.send_signal(number)
    assert process.wait(20) in (-number, 128 + number)
    assert "Traceback" not in process.communicate()[1]
    Path("gate").unlink()
    parfocal.train(photos, settings, output="run", resume=True)
    assert_identical(last_state("run"), last_state(parfocal.train(photos, settings, output="whole").run))


def test_an_accelerator_is_read_a_step_later_and_logs_the_same(photos, monkeypatch):
    settings = TINY_CNN | {"train.steps": 9, "log.every": 2, "evaluate.every": 4, "checkpoint.every": 6}
    settings |= {"execution": {"precision": "fp16", "device": "cpu", "loss_scale": {"growth_interval": 2}}}
    parfocal.train(photos, settings, output="at once")
    queued, waits, step = [], [], Executor.step

    def counted(executor, batch):
        executor.reads_each_step = False
        step(executor, batch)
        queued.append(batch.step + 1)

    def download(tensor):
        asked = len(queued)
        return lambda: (waits.append((asked, len(queued))) if tensor.numel() else None, tensor)[1]

    monkeypatch.setattr(Executor, "step", counted)
    monkeypatch.setattr("parfocal.execution.step_metrics.download", download)
    parfocal.train(photos, settings, output="later")
    # Steps 4 and 8 are followed by an evaluation, 6 by a checkpoint, and 9 by the end.
    assert waits == [(1, 2), (2, 3), (4, 4), (6, 6), (8, 8), (9, 9)]
    assert timeless("later") == timeless("at once")
