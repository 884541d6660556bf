import json

import pytest

import parfocal
from parfocal.api import doctor
from parfocal.execution.executor import Executor
from parfocal.training.run import Run


@pytest.fixture(autouse=True)
def _with_a_quick_timing(monkeypatch):
    monkeypatch.setitem(doctor._TIMED, "data.size", 32)
    monkeypatch.setattr("parfocal.api.doctor.is_slow", lambda *_: True)


def test_a_sound_machine_passes_every_check(command):
    code, output, _ = command("doctor", "--device", "cpu")
    assert (code, output.count("| ok |"), output.splitlines()[-1]) == (0, 5, "This machine trains rightly.")
    assert "fp64" not in output  # which MPS does not have
    assert all(word in output for word in ("torch 2.", "classify", "regress", "recognize", "dino", "a plain loop"))


def test_a_wrong_gradient_a_wrong_resume_and_a_crash_are_each_found(command, monkeypatch):
    loss, restore = Executor._loss, Run.restore
    monkeypatch.setattr(doctor, "usable_tasks", lambda: ["classify"])
    monkeypatch.setattr(Executor, "_loss", lambda *arguments: 1.1 * loss(*arguments))
    monkeypatch.setattr(Run, "restore", lambda run, saved: (restore(run, saved), setattr(run, "step", run.step + 1)))
    monkeypatch.setattr("parfocal.api.doctor.beside_a_plain_loop", lambda *_: 1 / 0)
    code, output, _ = command("doctor", "--device", "cpu", "--json")
    checks = json.loads(output)["checks"]
    assert (code, [check["passed"] for check in checks]) == (1, [False] * 3)
    assert [check["result"][:5] for check in checks] == ["error", "error", "ZeroD"]


def test_an_unknown_device_is_bad_input():
    with pytest.raises(parfocal.BadInputError, match="--device cannot be 'tpu'"):
        parfocal.doctor(device="tpu")
