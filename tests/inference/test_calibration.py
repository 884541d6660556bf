"""`evaluate.calibrate`: scores that match the accuracy, and unknown images."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

import parfocal
from parfocal.models.out_of_distribution import Familiar
from parfocal.models.weights.stored import read_metadata
from parfocal.tasks.classify.calibration import matching_temperature, pooled_temperature

from support import TINY_CNN

CALIBRATED = TINY_CNN | {"evaluate.calibrate": "auto", "train.steps": 12, "optimizer.lr": 0.02}


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("true", [0.4, 2.5])
def test_the_temperature_that_made_the_labels_is_found(activation, true):
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 4)
    drawn = (
        functional.one_hot(logits.softmax(1).multinomial(1)[:, 0])
        if activation == "softmax"
        else logits.sigmoid().bernoulli()
    )
    assert matching_temperature(logits * true, drawn.bool(), activation) == pytest.approx(true, rel=0.04)


def test_a_few_images_without_a_mistake_do_not_make_scores_of_one():
    logits = torch.tensor([[2.0, 0.0]] * 9)
    temperature = matching_temperature(logits, logits > 0, "softmax")
    assert (logits / temperature).softmax(1)[0, 0] == pytest.approx(0.95, abs=1e-3)


def test_the_heads_temperature_serves_a_frozen_model_and_fades_beside_many_images():
    assert pooled_temperature(4.0, 30, 1.0, is_tuned=False) == 1
    assert pooled_temperature(4.0, 30, 1.0, is_tuned=True) == pytest.approx(2)
    assert pooled_temperature(4.0, 3000, 1.0, is_tuned=True) == pytest.approx(4, rel=0.02)
    assert pooled_temperature(None, 0, 1.0, is_tuned=True) is None


def test_only_the_head_changes_and_the_mean_score_is_the_estimate(run, photos):
    ours, trained = (
        load_file(max(run.run.glob(at))) for at in ("model.safetensors", "checkpoints/*/model.safetensors")
    )
    temperature = read_metadata(run.run / "model.safetensors").temperature
    assert temperature != 1
    for name, weight in trained.items():
        torch.testing.assert_close(ours[name], weight / temperature if name.startswith("head.") else weight)
    scores = [one.score for one in parfocal.predict(run.run, photos / "val")]
    assert np.mean(scores) == pytest.approx((run.estimate.value * 15 + 0.5) / 16, abs=1e-3)


def test_a_resumed_run_is_calibrated_once_and_its_earlier_export_goes(photos):
    whole = parfocal.train(photos, CALIBRATED, output="whole").run / "model.safetensors"
    parfocal.train(photos, CALIBRATED | {"train.stop_at": 5}, output="run")
    parfocal.export("run", output="run/model.pt2")
    for _ in range(2):
        parfocal.train("run", resume=True)
        assert Path("run/model.safetensors").read_bytes() == whole.read_bytes()
    assert [path.as_posix() for path in Path("run").rglob("*.pt2")] == ["run/earlier/1/model.pt2"]


def test_a_run_that_goes_on_from_a_model_starts_from_its_head_as_it_was_trained(run, photos):
    start = {"model.pretrained": run.run, "train.steps": 0, "evaluate.calibrate": True, "data.size": 16}
    again = parfocal.train(photos, start | {"log.report": False}).run
    files = [one / "model.safetensors" for one in (again, run.run)]
    torch.testing.assert_close(*(load_file(file)["head.weight"] * read_metadata(file).temperature for file in files))


def embeddings_of(kind, count, seed):
    mixing, random = np.random.RandomState(kind).normal(size=(12, 200)), np.random.RandomState(seed)
    return (random.normal(size=(count, 12)) @ mixing + random.normal(0, 1.5, (count, 200))).astype("f")


@pytest.mark.parametrize("copies", [1, 6])
def test_few_new_images_of_the_kind_are_unknown_however_often_the_old_ones_repeat(copies):
    known, groups = embeddings_of(0, 150, 1).repeat(copies, 0), np.arange(150).repeat(copies)
    familiar = Familiar.model_validate_json(Familiar.of(known, groups).model_dump_json())
    own, other = (np.mean(familiar.are_unknown(embeddings_of(kind, 1000, 2))) for kind in (0, 3))
    assert (0 < own <= 0.06, other) == (True, 1)
    assert familiar.are_unknown(np.full((1, 200), np.nan)) == [True]
    assert Familiar.of(known[:4], groups[:4]) is None


def test_an_unknown_image_is_flagged_everywhere_and_keeps_its_label(photos, command):
    run = parfocal.train(photos, CALIBRATED | {"model.args": {"widths": [16, 16, 48]}, "export.formats": ["onnx"]})
    Image.fromarray(np.indices((16, 16)).sum(0).astype(np.uint8) // 4 % 2 * 255).save("stripes.png")
    images = [photos / "val/red/0.jpg", "stripes.png"]
    for model in (run.run, run.exports[0].path):
        found = json.loads(command("predict", model, *images, "--json", "-o", "p.csv")[1])["predictions"]
        assert [(one["unknown"], bool(one["label"])) for one in found] == [(False, True), (True, True)]
    assert [row["unknown"] for row in csv.DictReader(Path("p.csv").read_text().splitlines())] == ["false", "true"]
    assert [line.endswith("\tunknown") for line in command("predict", model, *images)[1].splitlines()] == [False, True]
