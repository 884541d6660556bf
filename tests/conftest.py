import functools
import gc
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and their child processes must round alike
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

import parfocal
from parfocal.cli import main
from parfocal.core.messages import log

from support import TINY_CNN, write_photos
from support.forks import forked_supervisor

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _with_own_cache(tmp_path_factory):
    """For the fixtures of a module or the session. Each test then gets an empty one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARFOCAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _with_forked_ranks():
    with pytest.MonkeyPatch.context() as patch:
        stand_in = SimpleNamespace(Popen=forked_supervisor, PIPE=subprocess.PIPE, DEVNULL=subprocess.DEVNULL)
        patch.setattr("parfocal.distributed.launcher.subprocess", stand_in)
        yield


@pytest.fixture(autouse=True, scope="session")
def _with_one_table_of_onnx_operators():
    """PyTorch builds the same table for each export, which takes a second."""
    with pytest.MonkeyPatch.context() as patch:
        table = functools.cache(ONNXRegistry().from_torchlib)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(lambda **opset: copy_of(table(**opset))))
        yield


def copy_of(registry):
    """An export may add to it."""
    other = ONNXRegistry()
    vars(other).update(vars(registry), functions={target: list(found) for target, found in registry.functions.items()})
    return other


@pytest.fixture(autouse=True, scope="module")
def _with_quick_collections():
    """Each full collection, and each command makes one, would visit a million objects of the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch-home"))
    monkeypatch.setenv("PARFOCAL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def messages():
    """What Parfocal says while the test runs."""
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler)
    yield said
    log.removeHandler(handler)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """train/ and val/ with three classes that a tiny network can learn. Do not change them."""
    root = tmp_path_factory.mktemp("photos")
    write_photos(root / "train", per_class=12)
    write_photos(root / "val", per_class=5, seed=1)
    return root


@pytest.fixture(scope="session")
def run(photos, tmp_path_factory):
    """A finished run on `photos`. Do not change it."""
    overrides = TINY_CNN | {
        "train.epochs": 8,
        "optimizer.lr": 0.02,
        "data.crop_fraction": 0.8,
        "evaluate.calibrate": True,
    }
    return parfocal.train(photos, overrides, output=tmp_path_factory.mktemp("runs") / "run")


@pytest.fixture(scope="session")
def exported(run, tmp_path_factory):
    return parfocal.export(run.run, output=tmp_path_factory.mktemp("exports") / "model.onnx")


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the command in this process, and gives its exit code, standard output and standard error."""
    for setting in ("tune_allocator", "release_freed_memory"):
        monkeypatch.setattr(f"parfocal.cli.output.{setting}", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["parfocal", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capfd.readouterr())

    return run
