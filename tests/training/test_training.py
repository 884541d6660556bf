import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import parfocal
from parfocal import BadInputError, RunFailedError
from parfocal.config.loader import bundled_recipes
from parfocal.config.recipe import EarlyStopping
from parfocal.core.metrics import Metric
from parfocal.distributed.process_group import ProcessGroup
from parfocal.training import throughput
from parfocal.training.best_model import Selection
from parfocal.training.runs.record import BestModel

from support import TINY_CNN, TINY_RESNET, assert_identical, last_state, logged, write_photos


def test_a_run_learns_and_records_itself(run):
    assert (run.steps, run.metrics["top1"], run.skipped) == (8 * 5, 1.0, [])
    record = json.loads((run.run / "run.json").read_text())
    assert (record["version"], record["status"], record["classes"]) == (2, "finished", ["blue", "green", "red"])
    assert record["model"]["metrics"] == run.metrics == parfocal.eval(run.run).metrics
    assert record["environment"]["packages"]["torch"].startswith(torch.__version__.partition("+")[0])
    updates = logged(run.run, "train")
    assert [entry["step"] for entry in updates] == [1, 10, 20, 30, 40]
    assert updates[-1]["loss"] < updates[0]["loss"]
    assert updates[-1]["top1"] > 0.9
    assert [entry["step"] for entry in logged(run.run, "eval")] == list(range(5, 41, 5))
    assert logged(run.run, "eval")[-1]["per_class"]["red"]["samples"] == 5


def test_the_resolved_recipe_repeats_the_run(run):
    assert_identical(last_state(parfocal.train(run.run / "recipe.yaml", output="again").run), last_state(run.run))


def test_the_weights_load_strictly_into_timm(photos):
    result = parfocal.train(photos, TINY_RESNET | {"train.steps": 2, "ema": 0.5})
    network = timm.create_model("resnet10t", num_classes=3, channels=[8, 8, 16, 16])
    assert not any(network.load_state_dict(load_file(result.run / "model.safetensors"), strict=True))


def test_tensorboard_holds_what_the_log_does(photos):
    result = parfocal.train(photos, TINY_CNN | {"train.steps": 4, "log": {"every": 2}})
    events = EventAccumulator(str(result.run / "tensorboard")).Reload()
    expected = [entry["loss"] for entry in logged(result.run, "train")]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(expected)
    assert [event.step for event in events.Scalars("val/raw/top1")] == [4]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 50),
        ({"epochs": 0.5}, 3),
        ({"epochs": 2, "epoch_rounding": "floor"}, 8),
        ({"epochs": 2, "epoch_size": 0.5}, 6),
    ],
)
def test_a_dry_run_counts_and_writes_nothing(photos, settings, steps):
    result = parfocal.train(photos, TINY_CNN | {f"train.{key}": value for key, value in settings.items()}, dry_run=True)
    assert (result.steps, result.classes, result.samples) == (steps, 3, {"train": 36, "val": 15, "test": 0})
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("name", "parameters", "published_macs"),
    [("resnet18", 11_689_512, 1.814e9), ("vit_tiny_patch16_224", 5_717_416, 1.254e9)],
)
def test_a_dry_run_gives_the_published_size_without_a_download(name, parameters, published_macs):
    result = parfocal.train("synthetic", {"model.name": name, "data.synthetic.classes": 1000}, dry_run=True)
    assert (result.parameters, result.macs) == (parameters, pytest.approx(published_macs, rel=2e-3))


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipes_resolve(name, photos):
    result = parfocal.train(name, {"data.train": photos, "data.val": "auto", "export.formats": []}, dry_run=True)
    turns = 8 if name == "omniglot-arcface" else 1
    classes = 0 if "dino" in name else 93431 if "ms1m" in name else 3 * turns
    assert (result.classes, result.samples["train"]) == (classes, 36 * turns)


def test_a_data_set_smaller_than_one_batch_trains():
    result = parfocal.train(write_photos(Path("d"), 2), TINY_CNN | {"train.batch_size": 64, "train.epochs": 3})
    assert (result.steps, logged(result.run, "eval")[-1]["samples"]) == (3, 3)


def test_without_validation_the_last_average_is_deployed(photos):
    result = parfocal.train(photos, TINY_CNN | {"train.steps": 7, "data.val": 0, "ema": 0.9})
    assert (result.metrics, result.weights, result.best_step) == ({}, "ema", 7)
    average = {name.removeprefix("ema/"): t for name, t in last_state(result.run).items() if name.startswith("ema/")}
    assert_identical(load_file(result.run / "model.safetensors"), average)


def test_the_first_set_picks_the_best_of_raw_and_averaged_weights(photos):
    shutil.copytree(photos / "val/red", "misleading/blue")
    settings = {"data.val": {"odd": "misleading", "plain": photos / "val"}, "ema": 0.9, "optimizer.lr": 0.02}
    result = parfocal.train(photos, TINY_CNN | settings | {"train.steps": 12, "evaluate.every": 2})
    on_first = [entry for entry in logged(result.run, "eval") if entry["data"] == "odd"]
    best = max(on_first, key=lambda entry: (entry["metrics"]["top1"], -entry["val_loss"]))
    assert (len(on_first), result.best_step, result.weights) == (12, best["step"], best["weights"])
    assert result.best_step < 12
    assert "plain/top1" in result.metrics
    assert parfocal.eval(result.run).loss == pytest.approx(best["val_loss"], rel=1e-5)


def test_early_stopping_ends_the_run_for_good(photos):
    settings = TINY_CNN | {
        "train.steps": 100,
        "evaluate.every": 2,
        "train.early_stopping": {"patience": 3, "min_gain": 1},
    }
    assert [parfocal.train(photos, settings, resume=True).steps for _ in range(2)] == [8, 8]


def test_patience_counts_from_the_last_gain_that_was_large_enough():
    standing, stopping, given_up = Selection(), EarlyStopping(patience=2, min_gain=0.05), []
    for step, top1 in enumerate([0.5, 0.53, 0.6, 0.62, 0.4]):
        standing.consider(
            [BestModel(step=step, weights="raw", chosen_by="top1", metrics={"top1": top1})], Metric("top1"), stopping
        )
        given_up.append(standing.has_given_up(stopping))
    assert (given_up, standing.best.step) == ([False, False, False, False, True], 3)


def test_checkpoints_are_kept_as_asked_and_hold_no_pickle(photos):
    result = parfocal.train(photos, TINY_CNN | {"train.steps": 11, "checkpoint": {"every": 2, "keep": 3}})
    assert sorted(path.name for path in result.run.glob("checkpoints/*")) == [f"step-{n:08d}" for n in (8, 10, 11)]
    suffixes = {path.suffix for path in result.run.rglob("*.*")}
    assert suffixes == {".safetensors", ".json", ".jsonl", ".yaml", ".gz", ".npz", ".spare", ""}


def test_nothing_is_overwritten(run, photos):
    before = {path: path.read_bytes() for path in run.run.rglob("*") if path.is_file()}
    with pytest.raises(BadInputError, match=r"already holds a run. Add --resume"):
        parfocal.train(photos, TINY_CNN, output=run.run)
    assert before == {path: path.read_bytes() for path in run.run.rglob("*") if path.is_file()}
    Path("mine").mkdir()
    Path("mine/recipe.yaml").write_text("seed: 1")
    with pytest.raises(BadInputError, match=r"would overwrite its recipe.yaml"):
        parfocal.train(photos, TINY_CNN, output="mine", resume=True)


def test_a_moved_run_serves_without_its_data(photos):
    shutil.copytree(photos, "d")
    parfocal.train("d", TINY_CNN | {"train.steps": 1}).run.rename("moved")
    shutil.rmtree("d")
    assert len(parfocal.predict("moved", photos / "val").predictions) == 15
    assert parfocal.eval("moved", photos).samples == 15


def test_code_in_a_run_is_imported_only_on_trust(photos):
    own = {"model.name": "support.user_code:small_network", "model.args": {"width": 5}, "train.steps": 1}
    folder = parfocal.train(photos, TINY_CNN | own).run
    Path("child.yaml").write_text(f"extends: {folder / 'recipe.yaml'}")
    attempts = [
        lambda **trust: parfocal.embed(folder, photos / "val", **trust).dimensions == 5,
        lambda **trust: parfocal.eval(folder, **trust),
        lambda **trust: parfocal.export(folder, **trust),
        lambda **trust: parfocal.train(folder / "recipe.yaml", dry_run=True, **trust),
        lambda **trust: parfocal.train("child.yaml", dry_run=True, **trust),
        lambda **trust: parfocal.train(photos, {"model.pretrained": folder}, dry_run=True, **trust),
    ]
    for attempt in attempts:
        with pytest.raises(BadInputError, match="--trust-code"):
            attempt()
        assert attempt(trust_code=True)
    assert parfocal.predict(folder / "model.onnx", photos / "val").predictions


def test_a_loss_that_stays_non_finite_names_its_layer(photos):
    own = {"model.name": "support.user_code:takes_log_of_negatives", "model.args": {}, "train.steps": 500}
    with pytest.raises(RunFailedError, match=r"up to step 10, .* not finite is 5 \(Logarithm\)"):
        parfocal.train(photos, TINY_CNN | own | {"evaluate.every": 0}, output="run")
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"


def test_divergence_keeps_the_last_good_checkpoint(photos):
    explosion = [{"kind": "constant", "begin": 4, "start_value": 1e30}]
    settings = {
        "schedule": explosion,
        "optimizer.name": "sgd",
        "checkpoint": {"every": 1, "keep": 1},
        "train.steps": 99,
    }
    with pytest.raises(RunFailedError, match="diverged"):
        parfocal.train(photos, TINY_CNN | settings, output="run")
    assert all(tensor.abs().max() < 1e3 for tensor in last_state("run").values())


def test_a_tie_that_no_loss_decides_goes_to_the_later_weights():
    standing = Selection()
    for step in (0, 5):
        standing.consider(
            [BestModel(step=step, weights="raw", chosen_by="m", metrics={"m": 1.0})], Metric("m"), EarlyStopping()
        )
    assert standing.best.step == 5


@pytest.mark.parametrize(
    ("waiting", "workers", "is_cached", "advice"),
    [
        (1, 2, False, None),
        (9, 2, False, "50% of the time. To go faster, raise data.workers from 2 (there is room for 4), or set data.c"),
        (9, 4, False, "To go faster, set data.cache=true"),
        (9, 4, True, "more cores"),
    ],
)
def test_the_wait_leaves_out_evaluation_and_only_a_long_one_brings_advice(
    monkeypatch, waiting, workers, is_cached, advice
):
    seconds = []
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    monkeypatch.setattr(throughput, "usable_cores", lambda: 4)
    meter = throughput.Throughput(ProcessGroup(torch.device("cpu")))
    for _ in meter.timed(seconds.append(wait) for wait in (500, waiting, waiting)):  # workers are slow to start
        seconds.append(9)
        with meter.paused():
            seconds.append(100)
        figures = meter.take(batch_size=90)
    assert figures == pytest.approx({"images_per_second": 90 / (waiting + 9), "data_wait": waiting / (waiting + 9)})
    said = meter.advice(workers, is_cached=is_cached)
    assert said is None if advice is None else advice in said


def test_a_run_that_waits_for_data_says_so_in_each_line_and_at_the_end(photos, messages, monkeypatch):
    monkeypatch.setattr(throughput, "_SECONDS_WORTH_SAVING", 0.1)
    monkeypatch.setattr("parfocal.core.progress._SECONDS_BETWEEN_LINES", 0)
    Path("gate").touch()
    slow = {"name": "support.user_code:pause_at", "args": {"gate": "gate", "after": 0}}
    parfocal.train(photos, TINY_CNN | {"augment.custom": slow, "train.steps": 3, "data.workers": 0})
    lines = [message for message in messages if message.startswith("training")]
    assert ["of the time waiting" in line for line in lines] == [True] * 3
    steps, losses = zip(*(re.findall(r"training (\d)/3  loss (\S+)", line)[0] for line in lines), strict=True)
    assert (steps, len(set(losses))) == (("1", "2", "3"), 3)
    assert "raise data.workers from 0" in messages[-1]
