"""A device that is too small, and a signal in the middle of a long evaluation."""

import json
import signal
from pathlib import Path

import pytest
import torch

import parfocal
from parfocal import Interrupted, RunFailedError
from parfocal.execution.executor import Executor
from parfocal.execution.placement import PlacedNetwork

from support import TINY_CNN, TINY_VIT, assert_identical, last_state, logged, worst_error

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
