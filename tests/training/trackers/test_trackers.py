"""Trackers, model folders, the shell, and no connection to anywhere."""

import importlib.util
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.training.run import Run
from parfocal.training.trackers import services

from support import (
    TINY_CNN,
    TINY_DINO,
    TINY_FACES,
    TINY_RESNET,
    TINY_VIT,
    as_arguments,
    child_environment,
    logged,
    write_people,
)

SHORT = TINY_CNN | {"train.steps": 4, "log.every": 1}


def test_mlflow_gets_the_recipe_and_every_figure_of_a_resumed_run(photos, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    for stop in (2, None):
        result = parfocal.train(photos, SHORT | {"log.mlflow": "trial", "train.stop_at": stop}, resume=True)
    client = importlib.import_module("mlflow").MlflowClient()
    (entry,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (entry.info.status, entry.data.params["model.name"]) == ("FINISHED", "cnn_mini")
    history = [(one.step, one.value) for one in client.get_metric_history(entry.info.run_id, "train/loss")]
    assert history == [(one["step"], one["loss"]) for one in logged(result.run, "train")]
    assert entry.data.metrics["val/raw/top1"] == logged(result.run, "eval")[-1]["metrics"]["top1"]


def test_wandb_logs_offline(photos, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    result = parfocal.train(photos, SHORT | {"log.wandb": True})
    importlib.import_module("wandb").teardown()
    (stored,) = result.run.glob("wandb/offline-run-*/*.wandb")
    assert json.loads((result.run / "trackers.json").read_text())["wandb"] in stored.name
    assert all(repr(one["loss"]).encode() in stored.read_bytes() for one in logged(result.run, "train"))


def test_a_tracker_that_fails_does_not_end_the_run(photos, monkeypatch, messages):
    class Failing:
        id = "x"

        def add(self, *_):
            raise ConnectionError("the server is down")

    monkeypatch.setitem(services._KINDS, "mlflow", lambda *_: Failing())
    assert parfocal.train(photos, SHORT | {"log.mlflow": True}).status == "finished"
    assert sum("the server is down" in message for message in messages) == 1


@pytest.mark.parametrize("key", ["val/../raw/top1", "/a//b", "é: x" * 99, "train/loss"])
def test_any_name_becomes_a_key_that_mlflow_takes(key):
    importlib.import_module("mlflow.utils.validation")._validate_metric(services._as_key(key), 1.0, 0, 0)
    assert (services._as_key(key) == key) == (key == "train/loss")


@pytest.mark.parametrize(("name", "project"), [("wandb", "team/trial"), ("wandb", "x" * 129), ("mlflow", "x" * 501)])
def test_a_project_that_the_service_would_refuse_is_refused_before_the_run(photos, name, project):
    with pytest.raises(BadInputError, match=f"log.{name}: the name of a project"):
        parfocal.train(photos, SHORT | {f"log.{name}": project})


def test_no_step_waits_for_a_tracker_and_it_still_gets_all(photos, monkeypatch):
    class Stalled:
        id = "x"

        def add(self, step, _):
            sent.append((step, has_trained.wait(20)))

        def end(self, _):
            sent.append("end")

    sent, has_trained, finish = [], threading.Event(), Run.finish
    monkeypatch.setitem(services._KINDS, "mlflow", lambda *_: Stalled())
    monkeypatch.setattr(Run, "finish", lambda *arguments: (has_trained.set(), finish(*arguments)))
    parfocal.train(photos, SHORT | {"log.mlflow": True})
    assert list(dict.fromkeys(sent)) == [(1, True), (2, True), (3, True), (4, True), "end"]


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_missing_extra_names_its_command(photos, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(BadInputError, match=rf"pip install 'parfocal\[{name}\]'"):
        parfocal.train(photos, SHORT | {f"log.{name}": True})
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "settings",
    [
        TINY_RESNET | {"data.crop_fraction": 0.8},
        TINY_VIT | {"data.channel_order": "bgr", "data.mean": [0.2, 0.5, 0.7]},
        TINY_DINO,
    ],
    ids=["resnet", "vit", "dino"],
)
def test_timm_loads_a_model_folder_with_its_preprocessing(photos, command, settings):
    parfocal.train(photos, settings | {"train.steps": 1}, output="run")
    assert command("export", "run", "-o", "v1.2/")[0] == 0
    model = timm.create_model("local-dir:v1.2", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        (output,) = model(transform(Image.open(photo := photos / "val/red/0.jpg"))[None])
    if settings is TINY_DINO:
        assert output.tolist() == pytest.approx(parfocal.embed("run", photo).embeddings[0], abs=1e-4)
    else:
        scores = dict(zip(model.pretrained_cfg["label_names"], output.softmax(0).tolist(), strict=True))
        assert scores == pytest.approx(parfocal.predict("v1.2", photo, top=3).predictions[0].top, abs=1e-5)
        assert scores == pytest.approx(parfocal.predict("run", photo, top=3).predictions[0].top, abs=1e-5)


def test_the_card_names_the_first_weights_and_their_licence_and_no_path(run, photos, tmp_path):
    shutil.copytree(run.run, "first")
    recipe = Path("first/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("pretrained: false", "pretrained: hf-hub:timm/resnet18.a1_in1k"))
    parfocal.train(photos, {"model.pretrained": "first", "train.steps": 1}, output="second")
    card = (parfocal.export("second", output="shared").path / "README.md").read_text()
    assert "| `hf-hub:timm/resnet18.a1_in1k` | apache-2.0 |" in card
    assert "base_model: timm/resnet18.a1_in1k" in card
    assert "`blue`, `green`, `red`" in card
    assert str(tmp_path.parent) not in card
    for taken in ("first", "second/"):
        with pytest.raises(BadInputError, match="would overwrite"):
            parfocal.export("second", output=taken)


def test_a_folder_that_timm_cannot_load_says_so(messages):
    own = {"model.name": "cnn_mini", "model.args": {"widths": [8, 8, 8]}, "train.steps": 1}
    result = parfocal.train(write_people(Path("people"), "abcde"), TINY_FACES | own)
    folder = parfocal.export(result.run, output="folder").path
    assert {path.name for path in folder.iterdir()} == {"README.md", "model.onnx", "model.safetensors"}
    assert any("timm cannot load this folder" in message for message in messages)


def test_the_shell_completes_commands():
    asked = {"_PARFOCAL_COMPLETE": "complete_bash", "COMP_WORDS": "parfocal qu", "COMP_CWORD": "1"}
    done = subprocess.run([sys.executable, "-m", "parfocal"], env=child_environment() | asked, capture_output=True)
    assert done.stdout.split() == [b"quantize"]


def test_a_run_on_local_files_opens_no_connection(photos):
    program = f"""
import socket, sys
seen = []
def watch(event, args):
    sends = event in ("socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX
    if sends or event == "socket.getaddrinfo":
        seen.append(event)
        raise OSError("not here")
sys.addaudithook(watch)
import parfocal
run = parfocal.train({str(photos)!r}, {as_arguments(SHORT | {"log.report": True, "log.tensorboard": True})}).run
parfocal.predict(parfocal.export(run, output="folder").path / "model.onnx", {str(photos / "val")!r})
during = list(seen)
try:  # the watch itself works, and stops this before it leaves
    socket.getaddrinfo("localhost", None)
except OSError:
    print(during, len(seen))
"""
    environment = {name: value for name, value in child_environment().items() if name != "HF_HUB_OFFLINE"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[] 1"], done.stderr
