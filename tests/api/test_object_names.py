"""Objects that differ never share a name, and a later process finds the one that a run was trained with."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import parfocal
from parfocal import BadInputError
from parfocal.config.sections.data import Data
from parfocal.core import in_memory
from parfocal.data.readers.objects import open_kept
from parfocal.tasks.dino.config import Knn
from parfocal.tasks.dino.data.splits import choose_gallery

from support import TINY_CNN


@pytest.fixture(autouse=True)
def later_process(monkeypatch):
    def forget():
        monkeypatch.setattr(in_memory, "_objects", {})

    forget()
    return forget


def greys(count=32, first=0):
    levels = torch.arange(first, first + count, dtype=torch.uint8)
    return TensorDataset(levels.view(-1, 1, 1, 1).repeat(1, 3, 16, 16), torch.arange(count) * 4 // count)


def with_one_pixel_changed():
    images = greys()
    images.tensors[0][1, 0, 0, 0] = 200
    return images


def network(activation=None):
    layers = nn.Conv2d(3, 4, 3), activation or nn.LeakyReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)
    return nn.Sequential(*layers)


def own_layer(forward, **attributes):
    layer = type("Own", (nn.Module,), {"forward": forward})()
    vars(layer).update(attributes)
    return layer


VARIANTS = [
    lambda: nn.LeakyReLU(0.1),
    lambda: nn.LeakyReLU(0.9),
    lambda: own_layer(lambda self, values: values * self.gain, gain=2),
    lambda: own_layer(lambda self, values: values * self.gain, gain=3),
    lambda: own_layer(lambda self, values: values + self.gain, gain=3),
]


def test_each_name_keeps_its_own_network():
    networks, images = [network(make()) for make in VARIANTS * 2], torch.randn(2, 3, 8, 8)
    for name, one in zip([parfocal.provide(one) for one in networks], networks, strict=True):
        assert torch.equal(in_memory.kept(name)()(images), one(images))


def test_a_later_process_finds_each_network_whatever_its_weights(later_process):
    names = [parfocal.provide(network(make())) for make in VARIANTS]
    later_process()
    for make in VARIANTS:
        parfocal.provide(network(make()))
    values = torch.tensor([-1.0])
    assert [float(in_memory.kept(name)()[1](values)) for name in names] == pytest.approx([-0.1, -0.9, -2, -3, 2])

    later_process()
    parfocal.provide(other := network(nn.LeakyReLU(0.5)))
    with pytest.raises(BadInputError, match="differ from it in their settings"):
        in_memory.kept(names[0])
    parfocal.provide(other, name=names[0])
    assert in_memory.kept(names[0])()[1].negative_slope == 0.5


def test_one_pixel_tells_two_sets_apart():
    names = [parfocal.provide(images) for images in (greys(), with_one_pixel_changed())]
    assert [open_kept(name, needs_labels=True).open(1).getpixel((0, 0))[0] for name in names] == [1, 200]


def test_a_later_process_resumes_with_the_same_objects_and_no_others(later_process):
    def go_on(images, module, stop):
        settings = TINY_CNN | {"model.name": module, "model.args": {}, "data.val": 0, "train.steps": 2}
        return parfocal.train(images, settings | {"train.stop_at": stop}, output="run", resume=True).steps

    go_on(greys(), network(), 1)
    later_process()
    with pytest.raises(BadInputError, match="needs the same data"):
        go_on(with_one_pixel_changed(), network(), 2)
    with pytest.raises(BadInputError, match=r"model\.name was"):
        go_on(greys(), network(nn.LeakyReLU(0.5)), 2)
    assert go_on(greys(), network(), 2) == 2


def test_the_names_and_fingerprint_that_the_first_release_stored_still_hold():
    assert in_memory.stands_for(parfocal.provide(network()), "in_memory:Sequential_5886fb27fcfb")
    parfocal.provide(greys())
    stored = open_kept("in_memory:TensorDataset_e47f1ae0742e", needs_labels=True)
    assert stored.fingerprint() == "f86ba8bccad568194d11f89b58a53485"


@pytest.mark.parametrize(
    ("train", "val", "left"),
    [
        (greys(), greys(16, 100), range(32)),
        (Subset(greys(), range(32)), Subset(greys(), [31, 20, 10, 5]), sorted({*range(32)} - {31, 20, 10, 5})),
    ],
)
def test_the_gallery_lacks_only_the_images_that_are_queried(train, val, left):
    train, val = (open_kept(parfocal.provide(one), needs_labels=True) for one in (train, val))
    assert choose_gallery(Knn(), train, val, 0, Data()).rows.tolist() == list(left)
