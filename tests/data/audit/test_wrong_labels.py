"""`check --labels`, and the report's section."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import parfocal
from parfocal import BadInputError
from parfocal.data.audit import ridge
from parfocal.data.readers import open_dataset
from parfocal.inference.portfolio_features import portfolio_features
from parfocal.inference.source import find_model
from parfocal.models import portfolio
from parfocal.models.portfolio import Backbone

from support import TINY_CNN, write_people


@pytest.mark.parametrize("width", [5, 60])
def test_each_prediction_is_that_of_a_fit_without_its_group(width, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", [0.5])
    random = np.random.RandomState(0)
    features, targets = random.normal(size=(30, width)), random.normal(size=(30, 2))
    groups, weights, design = random.randint(14, size=30), random.uniform(0.1, 1, 30), np.c_[features, np.ones(30)]
    found = ridge.cross_val_predict(features, targets, groups, weights)
    for group in set(groups):
        weighted = design.T * weights * (groups != group)
        head = np.linalg.solve(weighted @ design + 0.5 * np.eye(width + 1), weighted @ targets)
        np.testing.assert_allclose(found[groups == group], design[groups == group] @ head, atol=1e-8)


@pytest.fixture
def spoilt(run, photos, monkeypatch):
    monkeypatch.setattr(portfolio, "PORTFOLIO", [Backbone("tiny", str(run.run), 16)])
    shutil.copytree(photos, "d")
    Path("d/train/red/0.jpg").rename("d/train/blue/=red.jpg")
    Path("d/val/green/0.jpg").rename("d/val/red/green.jpg")
    return Path("d")


def test_changed_labels_are_the_suspects_in_any_split(spoilt, command):
    Path("d/train/blue/broken.jpg").write_text("?")
    found = json.loads(command("check", "d", "--labels", "-o", "review.csv", "--json")[1])["suspect_labels"]
    named = {(Path(one["path"]).name, one["label"], one["suggested"]) for one in found}
    assert named == {("=red.jpg", "blue", "red"), ("green.jpg", "red", "green")}
    assert found[0]["score"] >= found[1]["score"] > 0.5
    rows = list(csv.DictReader(Path("review.csv").read_text().splitlines()))
    assert [row | {"score": float(row["score"])} for row in rows] == found
    assert Path("review.html").read_text().count("<img") == 2
    Path("review.csv").write_text("my corrections")
    with pytest.raises(BadInputError, match="would overwrite"):
        parfocal.check("d", labels=True, output="review.csv")
    assert parfocal.check("d").suspect_labels is None


@pytest.mark.parametrize(
    ("right", "wrong", "settings"),
    [
        ({"red": "1.5", "green": "4.5", "blue": "9.5"}, "9.5", {}),
        ({"red": "warm;lit", "green": "lit", "blue": "cold"}, "cold", {"data.multi_label": True}),
    ],
    ids=["values", "several"],
)
def test_a_wrong_value_or_set_of_labels_comes_first(spoilt, photos, right, wrong, settings):
    paths = sorted(photos.glob("train/*/*"))
    rows = [(path, wrong if path == paths[-1] else right[path.parent.name]) for path in paths]
    Path("t.csv").write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in rows))
    first = parfocal.check("t.csv", settings, labels=True).suspect_labels[0]
    assert (first.path, first.label) == (str(paths[-1]), wrong)


def test_the_report_shows_the_suspects_and_heat_maps_of_its_mistakes(spoilt, run):
    start = {"model.pretrained": run.run / "model.safetensors", "model.new_head": True, "data.group": False}
    result = parfocal.train("d", TINY_CNN | start | {"train.steps": 0, "log.report": True})
    page = result.report.read_text()
    section = page.partition('id="suspect-labels"')[2].partition("</section>")[0]
    assert (section.count("<img"), "blue/=red.jpg" in section, "may be red" in section) == (1, True, True)
    assert page.count('alt="its heat map"') == 1


def test_other_peoples_identities_are_not_taken_for_the_training_ones(spoilt):
    write_people(Path("d/val"), "abcde")
    for name in ("red", "green", "blue"):
        shutil.rmtree(Path("d/val", name))
    suspects = parfocal.check("d", ["task=recognize"], labels=True).suspect_labels
    assert [Path(one.path).name for one in suspects] == ["=red.jpg"]


def test_a_middle_feature_map_joins_the_embedding(photos, monkeypatch):
    settings = {"model.name": "mobilenetv3_small_050", "model.args": {}, "data.size": 48, "train.steps": 0}
    run = parfocal.train(photos, TINY_CNN | settings).run
    monkeypatch.setattr(portfolio, "PORTFOLIO", [Backbone("tiny", str(run), 48, middle_stage=3)])
    images = open_dataset(photos / "val")
    found = portfolio_features([images], {}, "cpu")
    network = find_model(run).load_network().network
    pixels = np.stack([found.preprocessing(images.open(index))[0] for index in range(len(images))])
    with torch.no_grad():  # at a 16th of 48 pixels, the map is the grid
        maps = network.blocks[:4](network.bn1(network.conv_stem(torch.tensor(found.preprocessing.normalized(pixels)))))
    expected = ridge.concatenated([maps.flatten(1).numpy()]) / 2**0.5
    np.testing.assert_allclose(found.values[:, network.head_hidden_size :], expected, atol=1e-4)
