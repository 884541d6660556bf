"""Recognition as a user meets it, and on every layout."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError
from parfocal.data.readers import open_dataset
from parfocal.models.layers.embedding import embedding_layer
from parfocal.tasks.recognize.data.orientations import in_orientations
from parfocal.tasks.recognize.initialization import fitted_embedding
from parfocal.training.checkpoints import centers

from support import OTHER_TASK, TINY_FACES, TINY_VIT, assert_identical, last_state, logged, write_people
from support.ranks import Align, on_ranks, train_on

TIMM_BACKBONE = TINY_VIT | OTHER_TASK | {"task": "recognize", "recognize.embedding_size": 12, "model.args.depth": 2}
SAMPLED = {"recognize.classes": 101, "recognize.sample_ratio": 0.1, "data.synthetic.classes": 101}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    root = tmp_path_factory.mktemp("people")
    write_people(root / "train", [f"p{number}" for number in range(11)])
    write_people(root / "val", ["Ann", "Bob", "Cy", "Di"])
    return root


@pytest.fixture(scope="module")
def recognizer(people, tmp_path_factory):
    settings = TINY_FACES | {"train.steps": 30, "evaluate.every": 15, "optimizer.lr": 0.01, "ema": 0.5}
    return parfocal.train(people, settings, output=tmp_path_factory.mktemp("faces") / "run")


def centres_of(run):
    files = sorted(max(Path(run).glob("checkpoints/step-*")).glob("centers/*"))
    return {key: torch.cat([load_file(file)[key] for file in files]) for key in load_file(files[0])}


def test_it_learns_and_the_export_scores_alike_with_its_threshold_and_no_centres(recognizer, people):
    losses = [entry["loss"] for entry in logged(recognizer.run, "train")]
    assert losses[-1] < losses[0] / 2
    assert recognizer.metrics["verification_accuracy"] > 0.9
    assert not any("center" in name for name in load_file(recognizer.run / "model.safetensors"))
    path = parfocal.export(recognizer.run, output="faces.onnx").path
    own, exports = parfocal.eval(recognizer.run), parfocal.eval(path, people)
    assert own.metrics == exports.metrics == recognizer.metrics
    model = onnx.load(path)
    assert json.loads(model.metadata_props[-1].value)["recognition"]["threshold"] == own.details["threshold"]
    assert [output.name for output in model.graph.output] == ["embeddings"]
    np.testing.assert_allclose(np.linalg.norm(parfocal.embed(path, people / "val").embeddings, axis=1), 1, atol=1e-5)


def test_eval_leaves_out_the_identities_that_were_trained_on(recognizer, people):
    shutil.copytree(people / "val", "mixed")
    shutil.copytree(people / "train", "mixed", dirs_exist_ok=True)
    result = parfocal.eval(recognizer.run, "mixed")
    assert (result.samples, result.metrics) == (16, recognizer.metrics)


@pytest.mark.parametrize(("depth", "name"), [("auto", "p0/2023"), (1, "p0")])
def test_a_run_and_its_export_name_a_gallerys_folders_alike(people, depth, name):
    run = parfocal.train(people, TINY_FACES | {"train.steps": 1, "recognize.identity_depth": depth}).run
    path = parfocal.export(run, output="model.onnx").path
    shutil.copytree(people / "train/p0", "known/p0/2023")
    shutil.copytree(people / "train/p1", "known/p1/2023")
    for model in (parfocal.load(run), parfocal.load(path), parfocal.load(path, ["data.workers=0"])):
        assert model.predict(people / "train/p0/p0_0001.jpg", gallery="known", threshold=-1)[0].label == name


def test_tiles_must_lie_within_a_batch_norm_group(people):
    settings = {
        "model.name": "resnet10t",
        "model.args": {"tiles": [2, 2]},
        "train.batch_size": 12,
        "train.norm_batch": 6,
    }
    with pytest.raises(BadInputError, match="tiles joins 4 images"):
        parfocal.train(people, TINY_FACES | settings | {"model.pretrained": False, "data.size": 32}, dry_run=True)


def test_a_gallery_names_the_nearest_identity_or_none(recognizer, people, command):
    shutil.copytree(people / "val/Ann", "known/Ann")
    shutil.copy(people / "val/Bob/Bob_0001.jpg", "known/Bob.jpg")
    write_people(Path("new"), ["Ann", "Bob", "Cy"], per_person=1, seed=1)
    predictions = parfocal.predict(recognizer.run, "new", gallery="known", top=3).predictions
    assert [(one.label, len(one.top)) for one in predictions] == [("Ann", 2), ("Bob", 2), (None, 2)]
    code, output, _ = command("predict", recognizer.run, "new/Ann", "--gallery", "known", "--threshold", "1")
    assert (code, output.split("\t")[1]) == (0, "(none)")
    with pytest.raises(BadInputError, match="--gallery"):
        parfocal.predict(recognizer.run, "new")


@pytest.mark.parametrize(
    "network",
    [
        TIMM_BACKBONE,
        TINY_FACES | {"model.name": "mobilefacenet", "model.args": {}},
        TINY_FACES | {"model.name": "facevit_tiny", "model.args": {"depth": 1, "embed_dim": 16, "patch_size": 5}},
    ],
    ids=["timm", "mobilefacenet", "facevit"],
)
def test_every_kind_of_network_trains_exports_and_starts_another_run(network, people):
    settings = network | {"train.steps": 1, "evaluate.at_start": False, "data.val": 0.3}
    first = parfocal.train(people / "train", settings, output="first")
    assert parfocal.eval(first.run).metrics == first.metrics
    assert parfocal.export(first.run, output="model.pt2").max_abs_error < 1e-4
    parfocal.train(people, {"task": "recognize", "model.pretrained": first.run, "train.steps": 0}, output="second")
    assert_identical(load_file("second/model.safetensors"), load_file("first/model.safetensors"))


@pytest.mark.parametrize("storage", ["fp32", "bf16"])
def test_a_resume_is_exact(people, storage, monkeypatch):
    monkeypatch.setattr(centers, "_VALUES_PER_FILE", 12 * 30)
    settings = TINY_FACES | SAMPLED | {"train.steps": 4, "data.val": 0, "execution.centers.precision": storage}
    parfocal.train(people, settings, output="whole")
    parfocal.train(people, settings | {"train.stop_at": 2}, output="parts")
    parfocal.train(people, settings | {"execution.centers.host": True}, output="parts", resume=True)
    assert_identical(last_state("parts") | centres_of("parts"), last_state("whole") | centres_of("whole"))


def test_centres_and_momentum_saved_on_two_ranks_resume_on_one_and_three():
    settings = TINY_FACES | SAMPLED | {"train.batch_size": 12, "train.norm_batch": 2, "optimizer.name": "sgd"}
    settings |= {"train.steps": 3, "data.val": 0, "train.stop_at": 2, "checkpoint.keep": "all"}
    on_ranks(2, {"two": partial(train_on, settings, "two")})
    saved = centres_of("two")
    assert (saved["weight"].shape, bool(saved["momentum_buffer"].any())) == ((101, 12), True)
    for ranks in (1, 3):
        shutil.copytree("two", f"on-{ranks}")
        assert_identical(on_ranks(ranks, {"": partial(train_on, settings, f"on-{ranks}")})[""], saved)


LAYOUTS = {
    1: {"micro-batches": {"micro_batch": 4}, "fp16": {"precision": "fp16", "micro_batch": 12}},
    2: {"replicas": {"micro_batch": 4}, "shards": {"shard": True}},
    3: {"replicas": {}},
    4: {"stages and replicas": {"pipeline": 2, "micro_batch": 4}},
}
ALIGNED = TIMM_BACKBONE | SAMPLED | {"train.batch_size": 24, "train.norm_batch": 4, "ema": 0.9, "data.val": 0}


@pytest.mark.parametrize("processes", LAYOUTS)
@pytest.mark.slow
def test_every_layout_is_aligned(processes):
    kinds = {
        "1.0": {"recognize.sample_ratio": 1.0, "optimizer": {"name": "adamw", "clip": 1.0}},
        "0.1": {"recognize.classes": 1001, "optimizer": {"name": "sgd", "weight_decay": 0.1}},
    }
    cases = {
        f"{ratio}, {layout}": ALIGNED | settings | {"execution": keys | {"device": "cpu"}}
        for ratio, settings in kinds.items()
        for layout, keys in LAYOUTS[processes].items()
    }
    if processes == 2:
        facevit = {"model.name": "facevit_tiny", "model.args": {"depth": 2, "embed_dim": 16, "patch_size": 4}}
        faces = {key: value for key, value in ALIGNED.items() if not key.startswith("model.args")}
        cases |= {
            "dense": ALIGNED | {"recognize.dense_update": True, "optimizer.clip": {"norm": 1.0, "scope": "group"}},
            "half storage": ALIGNED | {"execution.centers.precision": "bf16", "optimizer.name": "nesterov"},
            "unclipped centres": faces | TINY_FACES | {"recognize.clip_centers": False, "optimizer.clip": 1.0},
            "facevit in stages": faces | facevit | {"execution.pipeline": 2},
        }
    for name, result in on_ranks(processes, {name: Align(case) for name, case in cases.items()}).items():
        assert (result.aligned, result.updates, result.not_exercised) == (True, 2, []), (name, result.worst)


def test_faults_in_the_centres_are_caught():
    settings = ALIGNED | {"execution.micro_batch": 12, "optimizer.name": "sgd"}
    faults = ["centres that never move", "a centre gradient from one micro-batch"]
    for result in on_ranks(1, {fault: Align(settings, fault, updates=1) for fault in faults}).values():
        assert (result.aligned, "class_centers" in result.worst.name) == (False, True)


def test_plan_counts_the_centres_and_halves_them_where_it_must():
    def planned(classes):
        settings = {"recognize.classes": classes, "recognize.sample_ratio": 0.1, "model.name": "iresnet18"}
        return parfocal.plan("arcface-r50-ms1m", settings | {"data.size": 16}, devices=8, memory="32GB")

    fitting, halved = planned(8_000_000), planned(80_000_000)
    assert (fitting.proposed.centers, fitting.execution["centers"]) == (1_000_000 * 512 * 8, {"precision": "fp32"})
    assert (halved.proposed.centers, halved.execution["centers"]) == (10_000_000 * 512 * 4, {"precision": "bf16"})


def test_other_data_does_not_inherit_the_runs_root(people):
    Path("pairs.txt").write_text("1\nAnn 1 2\nAnn 1 Bob 1")
    rooted = {"data.val": "pairs.txt", "recognize.verification.root": people / "val", "train.steps": 0}
    run = parfocal.train(people, TINY_FACES | rooted).run
    assert parfocal.eval(run, "pairs.txt").samples == 3
    shutil.copy("pairs.txt", "other.txt")
    with pytest.raises(BadInputError, match="there is no image"):
        parfocal.eval(run, "other.txt")
    assert parfocal.eval(run, "other.txt", {"recognize.verification.root": people / "val"}).samples == 3


def test_a_pretrained_backbone_starts_with_a_fitted_embedding_and_centres(run, people):
    def start(**settings):
        overrides = {"task": "recognize", "model.pretrained": run.run, "train.steps": 1, "train.batch_size": 32}
        overrides |= {"recognize": {"margin": {"m2": 0}, "embedding_size": 8} | settings, "augment.padding": 0}
        result = parfocal.train(people, overrides, output=str(len(settings)))
        return logged(result.run, "train")[0]["top1"]

    assert start() > 0.7 > 0.4 > start(fit_embedding=False)


def test_the_fitted_embedding_damps_what_varies_within_an_identity():
    torch.manual_seed(0)
    labels, layer = torch.arange(50).repeat(20), embedding_layer(4, 4)
    features = 5 + torch.randn(50, 4)[labels] + torch.randn(1000, 4) * torch.tensor([3, 0.5, 0.5, 1])
    layer.load_state_dict(fitted_embedding(layer, features, labels), strict=False)
    embeddings = layer.eval()(features).detach()
    within = torch.linalg.eigvalsh((embeddings - embeddings.view(20, 50, 4).mean(0)[labels]).T.cov())
    assert within.max() < 3 * within.min()  # it was 36 times
    torch.testing.assert_close(embeddings.mean(0), torch.zeros(4), atol=1e-4, rtol=0)


def test_orientations_are_identities_of_their_own(people):
    images = open_dataset(people / "val")
    turned, first = in_orientations(images, 8, channels=3), np.asarray(images.open(0))
    assert (len(turned), len(turned.classes), set(turned.class_counts())) == (8 * 16, 8 * 4, {4})
    expected = {np.rot90(side, turns).tobytes() for side in (first, first[::-1]) for turns in range(4)}
    assert {turned.open(index).tobytes() for index in range(8)} == expected
    assert turned.labels[:16].tolist() == [*range(8)] * 2


def test_a_sequential_network_gets_its_embedding_layer_once(people):
    settings = TINY_FACES | {"model.name": "support.user_code:flat_features", "model.args": {}, "train.steps": 1}
    run = parfocal.train(people, settings).run
    assert parfocal.embed(run, people / "val", trust_code=True).dimensions == 12
