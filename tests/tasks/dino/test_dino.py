"""DINO as a user meets it, and on every layout."""

import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe

from support import TINY_DINO, Bench, assert_identical, last_state, logged, write_photos
from support.ranks import Align, on_ranks

DINO_CNN = TINY_DINO | {"model.name": "cnn_mini", "model.args": {"widths": [8, 8, 8]}, "train.norm_batch": 2}


@pytest.fixture(scope="module")
def backbone(photos, tmp_path_factory):
    settings = TINY_DINO | {"train.steps": 6, "evaluate.every": 3, "data.val": 0, "dino.teacher_momentum": 0.5}
    return parfocal.train(photos, settings, output=tmp_path_factory.mktemp("dino") / "run").run


def test_the_teachers_backbone_leaves_the_run_and_loads_into_timm(backbone):
    state, deployed = last_state(backbone), load_file(backbone / "model.safetensors")
    assert_identical(deployed, {name: state[f"teacher/{name}"] for name in deployed})
    assert not torch.equal(state["teacher/norm.weight"], state["raw/norm.weight"])
    assert state["task/center"].any()
    timm.create_model("vit_mini", num_classes=0, img_size=16, **TINY_DINO["model.args"]).load_state_dict(deployed)


def test_a_backbone_embeds_exports_is_probed_and_starts_a_classifier(backbone, photos):
    exported = parfocal.export(backbone, output="backbone.onnx").path
    own, exports = (parfocal.embed(model, photos / "val").embeddings for model in (backbone, exported))
    np.testing.assert_allclose(exports, own, atol=1e-4)
    scored = parfocal.eval(exported, photos)
    assert (scored.metrics, scored.samples) == ({"knn_top1": 1.0, "linear_top1": 1.0}, 15)
    assert parfocal.eval(exported, photos / "val").metrics.keys() == {"knn_top1"}
    tuned = parfocal.train(photos, {"model.pretrained": backbone, "train.steps": 0, "execution.device": "cpu"})
    np.testing.assert_allclose(parfocal.embed(tuned.run, photos / "val").embeddings, own, atol=1e-5)
    with pytest.raises(BadInputError, match="no classes to predict"):
        parfocal.predict(backbone, photos / "val")
    with pytest.raises(BadInputError, match="needs labels"):
        parfocal.eval(backbone)


def test_knn_is_shown_beside_the_untrained_figure(photos, messages):
    result = parfocal.train(photos, DINO_CNN | {"train.steps": 2, "evaluate.every": 2})
    assert [entry["step"] for entry in logged(result.run, "eval")] == [0, 2]
    assert any("before training)" in message for message in messages)
    assert result.metrics["knn_top1"] == max(entry["metrics"]["knn_top1"] for entry in logged(result.run, "eval"))
    assert logged(result.run, "train")[0].keys() >= {"teacher_entropy", "feature_spread"}


def test_a_flat_or_nested_folder_of_tiny_grey_and_thin_images_trains():
    Path("d/a/b").mkdir(parents=True)
    for place, (mode, size) in enumerate([("RGB", (1, 1)), ("L", (30, 30)), ("RGB", (900, 1)), ("L", (2, 700))]):
        for name in (f"d/{place}.png", f"d/a/b/{place}.jpg"):
            Image.new(mode, size, "grey").save(name)
    result = parfocal.train("d", TINY_DINO | {"train.steps": 2})
    assert (result.steps, result.skipped, result.metrics) == (2, [], {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dino.views.local_size": 7}, "Use dino.views.local_size=8"),
        ({"data.size": 19}, "Use data.size=20"),
        ({"data.val": 0.2}, "needs labels.*data.val=0"),
        ({"data.val": "flat"}, "has no labels"),
        ({"dino.knn.gallery": "flat"}, "Name them in data.val"),
        ({"augment.mixup": 0.2}, "augment.mixup has no effect, as the task is dino"),
        ({"task": "classify"}, "add task=dino"),
    ],
)
def test_bad_input_is_refused_with_the_fix(photos, settings, message):
    shutil.copytree(photos / "val/red", "flat")
    with pytest.raises(BadInputError, match=message):
        parfocal.train("flat", TINY_DINO | settings, output="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("network", [TINY_DINO, DINO_CNN], ids=["vit", "cnn"])
def test_a_resume_is_exact(photos, network):
    settings = network | {"train.steps": 8, "evaluate.every": 0}  # the last layer thaws at step 5
    parfocal.train(photos, settings, output="whole")
    parfocal.train(photos, settings | {"train.stop_at": 3}, output="parts")
    parfocal.train(photos, settings | {"data.workers": 1}, output="parts", resume=True)
    assert_identical(last_state("parts"), last_state("whole"))


def test_the_last_layer_thaws_and_only_the_student_drops_blocks():
    bench = Bench(TINY_DINO | {"dino.head.freeze": 1, "dino.drop_path": 0.5, "schedule": {"warmup": 0}})
    assert [bool(bench.change(step)["dino_head.last_layer.weight"].any()) for step in (0, 1)] == [False, True]
    drops = [placed.network.blocks[1].drop_path1 for placed in bench.executor.placed.values()]
    assert [(drop.training, drop.drop_prob) for drop in drops] == [(True, 0.5), (False, 0.5)]


def test_only_one_micro_batchs_activations_are_alive_at_a_time():
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)
            sizes.append(sum(one.tensor.nbytes for one in alive))

    peaks = []
    for batch_size in (2, 8):
        bench = Bench(TINY_DINO | {"train.batch_size": batch_size, "execution.micro_batch": 2})
        alive, sizes = weakref.WeakSet(), []
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            bench.change()
        peaks.append(max(sizes))
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize(
    ("forced", "named"),
    [
        ({}, []),
        ({"dino.teacher_temperature": 5.0}, ["DINO has collapsed to uniform"]),
        ({"dino.center_momentum": 1.0, "dino.teacher_temperature": 0.01}, ["DINO has collapsed to one prototype"]),
    ],
    ids=["healthy", "uniform", "one prototype"],
)
def test_a_collapse_is_named_and_a_healthy_start_is_not(photos, messages, forced, named):
    brief = {"train.steps": 240, "data.val": 0, "dino.views.local_crops": 0, "model.args.depth": 1}
    parfocal.train(photos, TINY_DINO | brief | {"dino.teacher_momentum": 0.9, "optimizer.lr": 1e-3} | forced)
    assert [message.partition(":")[0] for message in messages if "collapse" in message] == named


LAYOUTS = {
    1: {"micro-batches": {"micro_batch": 2}, "fp16": {"precision": "fp16", "loss_scale": 128, "micro_batch": 4}},
    2: {
        "replicas": {},
        "shards": {"shard": True, "micro_batch": 2, "recompute": True},
        "stages": {"pipeline": 2, "micro_batch": 2},
        "a stage for the last layer": {"pipeline": ["dino_head.last_layer"]},
    },
    4: {"stages and shards": {"pipeline": 2, "shard": True, "micro_batch": 2}},
}


@pytest.mark.parametrize("processes", LAYOUTS)
@pytest.mark.slow
def test_student_teacher_and_centre_are_aligned_on_every_layout(processes):
    networks = {"vit": TINY_DINO, "cnn": DINO_CNN | {"dino.head.batch_norm": True, "train.batch_size": 16}}
    cases = {
        f"{network}, {layout}": Align(settings | {"execution": keys | {"device": "cpu"}}, updates=3)
        for network, settings in networks.items()
        for layout, keys in LAYOUTS[processes].items()
        if (network, layout) != ("cnn", "fp16")
    }
    for name, result in on_ranks(processes, cases).items():
        assert (result.aligned, result.updates, result.not_exercised) == (True, 3, []), (name, result.worst)
        assert result.worst_by_kind.keys() >= {"gradient", "update", "teacher", "state"}


def test_a_teacher_or_centre_that_moves_per_micro_batch_is_caught():
    settings = TINY_DINO | {"execution.micro_batch": 4}
    faults = {"teacher": "a teacher moved per micro-batch", "state": "a centre moved per micro-batch"}
    results = on_ranks(1, {kind: Align(settings, fault, updates=3) for kind, fault in faults.items()})
    for kind, result in results.items():
        assert (result.aligned, result.worst_by_kind[kind] > 0.01) == (False, True)


def test_no_image_is_its_own_neighbour():
    write_photos(Path("noise"), 10, classes="abcd")
    settings = TINY_DINO | {"train.steps": 0, "data.val": "noise", "dino.knn.k": 1}
    result = parfocal.train("noise", settings)
    assert result.metrics == parfocal.eval(result.run, "noise", ["dino.knn.gallery=noise"]).metrics
    assert result.metrics["knn_top1"] < 0.6


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "vit_relpos_small_patch16_224", "vit_mini"])
def test_the_network_that_is_trained_is_the_one_that_is_deployed(name):
    network, images = Bench(TINY_DINO | {"model.name": name}).network.eval(), torch.randn(2, 3, 16, 16)
    stock = timm.create_model(name, num_classes=0, img_size=16, **TINY_DINO["model.args"]).eval()
    assert not stock.load_state_dict(network.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(network(images), stock(images))


def test_one_setting_leaves_the_tasks_other_defaults():
    given = ["task=dino", "optimizer.clip=1.0", "dino.views.color_jitter.hue=0.05", "schedule=linear"]
    recipe = load_recipe("synthetic", given)
    assert (recipe.optimizer.clip.scope, recipe.dino.views.color_jitter.brightness) == ("tensor", 0.4)
    assert (recipe.schedule.kind, recipe.schedule.warmup) == ("linear", "10%")


def test_unlabelled_splits_train_without_knn_and_a_resume_needs_the_same_gallery(photos):
    for split in ("train", "val"):
        shutil.copytree(photos / split / "red", f"d/{split}")
    assert parfocal.train("d", TINY_DINO, dry_run=True).samples == {"train": 12, "val": 0, "test": 0}
    settings = TINY_DINO | {"train.steps": 0, "data.val": photos / "val", "dino.knn.gallery": "gallery"}
    shutil.copytree(photos / "train", "gallery")
    parfocal.train("d", settings)
    Path("gallery/red/0.jpg").unlink()
    with pytest.raises(BadInputError, match="the gallery of val had 36 images and now has 35"):
        parfocal.train("d", settings, resume=True)
