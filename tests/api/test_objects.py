"""A torch `Dataset` and an `nn.Module`, as a notebook has them."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import parfocal
from parfocal import BadInputError
from parfocal.core import in_memory

from support import TINY_CNN, assert_identical, last_state

SHORT = TINY_CNN | {"train.steps": 4, "data.scaled_decode": False}


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor(), np.asarray])
def test_a_dataset_trains_as_its_folder_does(photos, transform):
    train, val = (ImageFolder(photos / split, transform) for split in ("train", "val"))
    given = parfocal.train(train, SHORT | {"data.val": val}, output="given")
    assert given.metrics == parfocal.train(photos, SHORT, output="named").metrics
    assert_identical(last_state("given"), last_state("named"))


def test_a_module_goes_from_its_own_weights_to_an_export_and_a_report(photos, monkeypatch):
    module, val = network(), ImageFolder(photos / "val")
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    settings = SHORT | {"model.name": module, "model.args": {}, "log.report": True}
    parfocal.train(photos, settings | {"train.steps": 0}, output="start")
    assert_identical({name: last_state("start")[f"raw/{name}"] for name in before}, before)
    result = parfocal.train(ImageFolder(photos / "train"), settings | {"data.val": val})
    assert_identical(module.state_dict(), before)
    assert "Left out" not in result.report.read_text()
    assert parfocal.eval(result.run).metrics == parfocal.eval(result.run, val).metrics == result.metrics
    exported = parfocal.export(result.run).path

    monkeypatch.setattr(in_memory, "_objects", {})  # as in a later process
    assert parfocal.eval(exported, photos / "val").metrics == result.metrics
    with pytest.raises(BadInputError, match=r"parfocal\.provide"):
        parfocal.eval(result.run, photos / "val")
    parfocal.provide(network())
    assert parfocal.eval(result.run, photos / "val").metrics == result.metrics


def test_a_timm_module_brings_its_preprocessing(photos):
    module = timm.create_model("test_vit", num_classes=3)
    data = parfocal.train(photos, {"model.name": module}, dry_run=True).recipe["data"]
    assert (data["size"], data["mean"]) == (160, [0.5] * 3)


def test_predict_takes_pictures_and_datasets(run, photos):
    val = ImageFolder(photos / "val")
    expected = [(one.label, one.score) for one in parfocal.predict(run.run, photos / "val").predictions]
    for images in (val, [picture for picture, _ in val]):
        assert [(one.label, one.score) for one in parfocal.predict(run.run, images).predictions] == expected
    assert parfocal.predict(run.run, Image.open(photos / "val/red/0.jpg")).predictions[0].label == "red"
    assert parfocal.eval(run.run, Subset(val, [14, 0])).per_class.keys() >= {"red", "blue"}


def test_two_sets_with_the_same_labels_stay_apart():
    sets = [TensorDataset(torch.full((4, 3, 8, 8), grey), torch.arange(4) % 2) for grey in (0.2, 0.7)]
    assert parfocal.provide(sets[0]) == parfocal.provide(sets[0]) != parfocal.provide(sets[1])


@pytest.mark.parametrize(
    ("images", "labels", "extra", "cause"),
    [
        (torch.full((4, 3, 8, 8), -1.5), [torch.arange(4)], {}, "Normalize"),
        (torch.zeros(4, 5), [torch.arange(4)], {}, "has the shape"),
        (torch.zeros(4, 3, 8, 8), [torch.eye(4)], {}, "one number or name"),
        (torch.zeros(4, 3, 8, 8), [torch.full((4,), -1)], {}, "not the number of a class"),
        (torch.zeros(4, 3, 8, 8), [], {}, "no label"),
        (torch.zeros(4, 3, 8, 8), [torch.arange(4)], {"execution.processes": 2}, "torchrun"),
    ],
)
def test_what_cannot_be_used_is_named(images, labels, extra, cause):
    with pytest.raises(BadInputError, match=cause):
        parfocal.train(TensorDataset(images, *labels), SHORT | extra)
