"""`data.cache`, and the features of a frozen backbone."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.core.io.cache import cache_folder
from parfocal.data import stores
from parfocal.training.setup.assembly import assemble

from support import (
    TINY_CNN,
    TINY_DINO,
    TINY_FACES,
    TINY_RESNET,
    assert_identical,
    last_state,
    worst_error,
    write_people,
)

CACHED = TINY_CNN | {"data.cache": True, "data.crop_fraction": 0.8, "train.steps": 4}


def filled(source, settings):
    assembly = assemble(load_recipe(source, settings))
    assembly.fill_caches()
    return assembly


def builds(messages):
    return sum(message.startswith("Cached") for message in messages)


@pytest.mark.parametrize("resize", ["shortest", "squash"])
def test_validation_sees_the_same_pixels_and_opens_no_file(photos, resize, monkeypatch):
    settings = CACHED | {"data.resize": resize, "data.size": [32, 24]}
    plain, cached = (filled(photos, settings | {"data.cache": on}) for on in (False, True))
    prepare, val = plain.metadata.preprocessing, plain.splits.val["val"]
    expected = [prepare(val.open(index))[0] for index in range(len(val))]
    monkeypatch.setattr(stores, "open_image", None)
    for index, pixels in enumerate(expected):
        assert np.array_equal(prepare(cached.splits.val["val"].open(index))[0], pixels)


def test_training_images_are_kept_at_the_stated_size_and_never_enlarged(photos):
    train = filled(photos, CACHED | {"data.cache": 30, "data.scaled_decode": False}).splits.train
    for index in range(len(train)):
        original = Image.open(train.name(index))
        if (side := min(original.size)) > 30:
            original = original.resize([length * 30 // side for length in original.size], Image.Resampling.BILINEAR)
        assert np.array_equal(train.open(index), original)
    assert len(pickle.dumps(train)) < 10_000
    assert np.array_equal(pickle.loads(pickle.dumps(train)).open(3), train.open(3))


def test_it_is_built_once_and_again_when_a_file_changes(photos, messages):
    shutil.copytree(photos, "photos")
    parfocal.train("photos", CACHED, dry_run=True)
    assert not list(cache_folder().glob("images*"))
    filled("photos", CACHED)
    filled("photos", CACHED)
    assert builds(messages) == 2
    Image.new("RGB", (40, 40), "white").save("photos/train/blue/0.jpg")
    assert np.asarray(filled("photos", CACHED).splits.train.open(0)).min() == 255
    assert builds(messages) == 3


def test_workers_and_a_resume_change_nothing_and_a_bad_file_is_still_listed(photos):
    shutil.copytree(photos, "photos")
    (bad := Path("photos/train/red/3.jpg")).write_bytes(b"")
    settings = CACHED | {"train.steps": 6, "data.val": 0}
    assert parfocal.train("photos", settings, output="whole").skipped == [str(bad.absolute())]
    parfocal.train("photos", settings | {"train.stop_at": 3, "data.workers": 2}, output="parts")
    shutil.rmtree(cache_folder())
    parfocal.train("photos", settings, output="parts", resume=True)
    assert_identical(last_state("parts"), last_state("whole"))


@pytest.mark.parametrize("task", [TINY_DINO, TINY_FACES | {"recognize.orientations": 4}], ids=["dino", "recognize"])
def test_images_that_need_no_resize_train_alike_in_every_task(task, messages):
    write_people(Path("people"), "abcdef")
    for cache in (False, 24):
        parfocal.train("people", task | {"data.cache": cache, "train.steps": 2}, output=f"run-{cache}")
    assert builds(messages)
    assert_identical(last_state("run-24"), last_state("run-False"))


FROZEN = TINY_RESNET | {
    "model.args": {"channels": [8, 8, 16, 16]},
    "model.freeze": "backbone",
    "train.epochs": 8,
    "evaluate.every": "2 epochs",
}


@pytest.mark.parametrize(("extra", "most"), [({}, 200), ({"augment.crop": "resized"}, 400)])
def test_a_frozen_backbone_computes_each_feature_once_and_trains_alike(photos, extra, most):
    seen = []

    def count(module, args):
        seen.append(len(args[0]) if getattr(module, "in_channels", 0) == 3 else 0)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        fast = parfocal.train(photos, FROZEN | extra, output="fast")
        remembering = sum(seen)
        uncached = {"execution.fast_paths": {"feature_cache": False}}
        plain = parfocal.train(photos, FROZEN | extra | uncached, output="plain")
    assert remembering < min(most, sum(seen) - remembering)
    assert fast.metrics == plain.metrics
    assert worst_error(last_state("fast"), last_state("plain")) < 1e-4


def test_only_the_head_of_a_frozen_backbone_moves_and_a_resume_is_exact(photos):
    for name, parts in {"start": [0], "whole": [None], "parts": [7, None]}.items():
        for stop in parts:
            parfocal.train(photos, FROZEN | {"train.stop_at": stop, "data.val": 0}, output=name, resume=True)
    start, end = (load_file(f"{name}/model.safetensors") for name in ("start", "whole"))
    assert {name for name in start if not torch.equal(start[name], end[name])} == {"fc.weight", "fc.bias"}
    assert_identical(last_state("parts"), last_state("whole"))
