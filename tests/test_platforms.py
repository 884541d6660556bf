"""What macOS, Windows and Apple's GPUs do otherwise, as far as it can be shown on any system."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import parfocal
from parfocal.config.sections.execution import Execution
from parfocal.layout.devices import holds_back_steps
from parfocal.models.memory_format import is_channels_last

from support import TINY_CNN, assert_identical, child_environment, last_state

SETTINGS = TINY_CNN | {"train.steps": 6, "evaluate.every": 2, "data.cache": True}
UNGUARDED = f"""
import multiprocessing.process, sys
import torch
import parfocal
from PIL import Image
from parfocal.core.system import processes

processes.START_METHOD = "spawn"
print("began", file=open("log", "a"))
start = multiprocessing.process.BaseProcess.start
multiprocessing.process.BaseProcess.start = lambda one: (print(one._target.__name__, file=open("log", "a")), start(one))

class Own(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return Image.new("RGB", (16, 16), (index * 9, 0, 0)), index % 2

settings = {SETTINGS!r}
if sys.argv[2] == "workers":
    parfocal.train(sys.argv[1], settings | {{"data.workers": 1}}, output="spawned")
    parfocal.train(Own(), settings | {{"data.workers": 1, "data.val": 0, "data.cache": False}}, output="own")
elif sys.argv[2] == "commands":
    run = parfocal.train(sys.argv[1], settings | {{"data.workers": 1, "log.report": True}}).run
    assert not parfocal.check(sys.argv[1]).has_failed
    exported = parfocal.export(run).path
    parfocal.quantize(run, {{"quantization.max_drop": 0.99, "quantization.calibration.samples": 8}})
    assert parfocal.eval(exported, sys.argv[1], {{"data.workers": 1}}).metrics == parfocal.eval(run).metrics
    assert len(parfocal.predict(run, [sys.argv[1] + "/val"]).predictions) == 15
    parfocal.embed(run, [sys.argv[1] + "/val"], output="embeddings.npz")
    parfocal.report(run)
else:
    settings |= {{"execution.processes": 2, "execution.pipeline": 2}}
    assert parfocal.align("synthetic", settings, updates=1).aligned
"""


def run_unguarded(photos, part):
    Path("script.py").write_text(UNGUARDED)
    done = subprocess.run(
        [sys.executable, "script.py", photos, part],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return Path("log").read_text().split(), done.stderr


def test_spawned_workers_start_once_and_a_script_needs_no_guard(photos):
    log, errors = run_unguarded(photos, "workers")
    assert (log.count("began"), log.count("_serve")) == (1, 2)  # one for training, and one for three evaluations
    assert errors.count("workers could not import your data set") == 1
    assert_identical(last_state("spawned"), last_state(parfocal.train(photos, SETTINGS | {"data.workers": 0}).run))


@pytest.mark.slow
def test_the_other_commands_work_with_spawning(photos):
    assert run_unguarded(photos, "commands")[0].count("began") == 1


@pytest.mark.slow
def test_ranks_can_be_spawned(photos):
    assert run_unguarded(photos, "ranks")[0] == ["began"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_file_is_replaced_or_removed_while_it_is_open(photos, monkeypatch):
    """Windows refuses that."""
    faults, checked = [], []

    def held():
        mapped = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        return mapped | {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}

    def watched(function, count):
        def call(*arguments, **options):
            for path in map(os.path.abspath, arguments[:count]) if not options else ():
                checked.append(path)
                faults.extend(one for one in held() if one == path or one.startswith(path + os.sep))
            return function(*arguments, **options)

        return call

    for name, count in {"replace": 2, "rename": 2, "unlink": 1, "remove": 1}.items():
        monkeypatch.setattr(os, name, watched(getattr(os, name), count))
    settings = SETTINGS | {"evaluate.calibrate": True, "checkpoint": {"every": 1, "keep": 1}, "log.tensorboard": True}
    for stop in (3, None):
        run = parfocal.train(photos, settings | {"train.stop_at": stop}, resume=True).run
        parfocal.export(run)
    parfocal.quantize(run, {"quantization.max_drop": 0.99, "quantization.calibration.samples": 8})
    assert str(run.absolute() / "model.safetensors") in checked
    assert faults == []


@pytest.mark.parametrize(("version", "is_trusted"), [("2.11.0", False), ("2.12.1", False), ("2.13.0", True)])
def test_mps_is_not_trusted_with_what_it_gets_wrong(version, is_trusted, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    mps, cuda = torch.device("mps"), torch.device("cuda")
    assert (holds_back_steps(mps), holds_back_steps(cuda)) == (is_trusted, True)
    assert (is_channels_last(Execution(), mps), is_channels_last(Execution(), cuda)) == (False, True)
