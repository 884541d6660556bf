"""`model.name=auto`, on a portfolio of tiny networks. One with zeros for weights sees nothing."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.models import portfolio
from parfocal.models.portfolio import Backbone
from parfocal.tasks.common.search import comparison
from parfocal.training import budget

from support import assert_identical, last_state, worst_error, write_photos

QUIET = {"execution.device": "cpu", "data.workers": 0, "log.tensorboard": False, "log.report": False}
CHEAP = Backbone("test_resnet", "hf-hub:timm/test_resnet.r160_in1k", 32, (24,), (48,), frozen=("*.running_mean",))
HEAVY = Backbone("test_vit", "hf-hub:timm/test_vit.r160_in1k", 32, patch=16, is_heavy=True, rate=2e-5)
SPARE = Backbone("test_efficientnet", "hf-hub:timm/test_efficientnet.r160_in1k", 32)


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    hub = SimpleNamespace(blind=set(), missing=set(), fetched=set())

    def download(repository, _):
        name = repository.removeprefix("timm/").partition(".")[0]
        if name in hub.missing:
            raise BadInputError(f"Cannot download the weights hf-hub:{repository}.")
        hub.fetched.add(name)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            weights = timm.create_model(name).state_dict()
        save_file({key: one * (name not in hub.blind) for key, one in weights.items()}, f"{name}.safetensors")
        return Path(f"{name}.safetensors")

    monkeypatch.setattr("parfocal.models.weights.pretrained.download_from_hub", download)
    monkeypatch.setattr(portfolio, "PORTFOLIO", (CHEAP, HEAVY))
    monkeypatch.setattr(portfolio, "FALLBACKS", (SPARE,))
    return hub


def trained(source, settings=None, output="run", **options):
    result = parfocal.train(source, QUIET | (settings or {}), output=output, **options)
    return result, load_recipe(Path(output, "recipe.yaml"))


def remarks(run="run"):
    return {one["network"]: one["remark"] for one in json.loads(Path(run, "run.json").read_text())["search"]["tried"]}


def test_a_cheap_network_without_errors_ends_the_search_and_is_fine_tuned(photos, hub):
    _, recipe = trained(photos, {"train.stop_at": 2})
    assert (hub.fetched, remarks()) == ({"test_resnet"}, {"test_resnet": "chosen, to be trained further"})
    assert (recipe.data.size, recipe.train.batch_size, recipe.train.epochs) == (32, 32, 25)
    start, now = load_file("test_resnet.safetensors"), load_file(max(Path("run").glob("checkpoints/*/tensors/*")))
    assert torch.equal(
        next(one for key, one in now.items() if key.endswith("bn1.running_var")), start["bn1.running_var"]
    )

    trained(photos, {"train.stop_at": 4}, resume=True)
    trained("run/recipe.yaml", {"train.stop_at": 4}, output="again")
    assert all(torch.allclose(one, last_state("again")[key], atol=1e-2) for key, one in last_state("run").items())
    trained(photos, {"train.stop_at": 4}, output="whole")
    assert_identical(last_state("whole"), last_state("run"))


def test_a_heavy_network_that_is_better_stays_frozen_and_sees_each_image_once(photos, hub, messages):
    hub.blind, seen = {"test_resnet"}, []

    def count(module, args):
        seen.append(len(args[0]) * bool(args[0].any()) if isinstance(module, timm.layers.PatchEmbed) else 0)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        result, recipe = trained(photos)
    assert (recipe.model.name, result.steps, result.metrics["top1"]) == ("test_vit", 0, 1)
    assert sum(seen) == 36 + 2 * 15 + 2  # calibrating sees the validation images again, and checks the head on noise
    assert any(
        "test_vit" in line and "100.0%  chosen, with no further training" in line
        for line in "\n".join(messages).split("\n")
    )
    assert "Choice of network" in parfocal.report("run", images=0).sections

    shutil.copytree(photos, "more")
    for split in ("train", "val"):
        write_photos(Path("more", split), 6, seed=len(split), classes=["grey"])
    result, recipe = trained("more", {"model.pretrained": "run"}, output="next")
    assert (recipe.model.name, result.steps, result.metrics["top1"]) == ("test_vit", 0, 1)


def test_a_key_of_training_is_never_left_without_effect(photos, hub):
    hub.blind = {"test_resnet"}
    result, recipe = trained(photos, {"ema": 0.9, "train.stop_at": 1, "data.size": 40})
    assert (recipe.model.name, recipe.optimizer.lr, result.steps) == ("test_vit", 2e-5, 1)
    assert recipe.model.args == {"dynamic_img_pad": True}


def test_regression_chooses_too(photos, hub):
    hub.blind = {"test_resnet"}
    values = {"red": 0.5, "green": 1.5, "blue": 2.5}
    Path("t.csv").write_text("".join(f"{one},{values[one.parent.name]}\n" for one in sorted(photos.glob("*/*/*"))))
    result, recipe = trained("t.csv")
    assert (recipe.task, recipe.model.name) == ("regress", "test_vit")
    assert result.estimate.value < 0.2


def test_offline_it_takes_what_is_there_or_says_what_is_missing(photos, hub, messages):
    hub.missing = {"test_resnet", "test_vit", "test_efficientnet"}
    with pytest.raises(BadInputError, match=r"(?s)test_vit at 32×32: its weights are missing.*hf-hub:timm/test_resnet"):
        trained(photos)
    hub.missing.remove("test_efficientnet")
    assert trained(photos, {"train.steps": 0})[1].model.name == "test_efficientnet"
    assert any("may differ from one made online" in message for message in messages)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "test_resnet"),
        ({"model.pretrained": False}, "resnet18"),
        ({"model.freeze": "layer1"}, "resnet18"),
        ({"model.name": "test_vit"}, "test_vit"),
    ],
)
def test_a_dry_run_downloads_nothing(photos, hub, settings, name):
    recipe = parfocal.train(photos, QUIET | settings | {"data.size": 32}, dry_run=True).recipe
    assert (recipe["model"]["name"], hub.fetched) == (name, set())


def test_limits_are_measured_on_the_exported_file(photos, hub, monkeypatch):
    monkeypatch.setattr(portfolio, "PORTFOLIO", (HEAVY,))
    recipe = trained(photos, {"model.max_size": "1 MB", "train.steps": 0})[1]
    assert remarks()["test_vit"].endswith("MB is over model.max_size")
    assert (recipe.model.name, recipe.model.max_size) == ("test_efficientnet", None)
    with pytest.raises(BadInputError, match=r"cnn_mini cannot be deployed: .* ms is over model\.max_latency"):
        trained(photos, {"model.name": "cnn_mini", "model.max_latency": "0.0001 ms", "data.size": 16}, output="slow")


def test_a_budget_becomes_steps_that_a_resume_keeps(photos, monkeypatch):
    monkeypatch.setattr(budget, "_seconds_per_step", lambda *_: 3600.0)
    settings = {"train.budget": "5.5 h", "train.batch_size": 8, "data.size": 32}
    result, recipe = trained(photos, settings | {"train.stop_at": 2})
    assert (recipe.train.steps, recipe.train.budget, result.steps) == (3, None, 2)
    assert trained(photos, settings, resume=True)[0].steps == 3


def test_a_budget_that_is_spent_leaves_the_fitted_head(photos, messages):
    result, recipe = trained(photos, {"train.budget": "1 ms"})
    assert (recipe.model.name, result.steps) == ("test_efficientnet", 0)
    assert any("beyond train.budget" in message for message in messages)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.budget=300", "a time with its unit"),
        ("train.budget=2 epochs", "a time with its unit"),
        ("model.max_size=5", "a size with its unit"),
        ("train={budget: 5 min, epochs: 2}", "not both"),
    ],
)
def test_times_and_sizes_need_their_units(override, message):
    with pytest.raises(BadInputError, match=message):
        load_recipe("synthetic", [override])


def test_the_cheaper_of_two_equals_is_preferred():
    random = np.random.RandomState(0)
    draws = [[(random.rand(256) < rate) * 1.0 for rate in (0.1, 0.1, 0.02)] for _ in range(200)]
    assert np.mean([comparison.winner(errors[:2]) for errors in draws]) < 0.2
    assert np.mean([comparison.winner(errors) == 2 for errors in draws]) > 0.9


def test_the_luck_of_choosing_among_equals_is_taken_out():
    random, folds = np.random.RandomState(0), np.arange(100) % 10
    chosen, corrected = [], []
    for _ in range(200):
        errors = list((random.rand(5, 100) < 0.3) * 1.0)
        chosen.append(errors[comparison.winner(errors)].mean())
        corrected.append(chosen[-1] * comparison.luck(errors, errors, folds))
    assert np.mean(chosen) < 0.275
    assert np.mean(corrected) == pytest.approx(0.3, abs=0.015)


@pytest.mark.parametrize("student", ["named", "limited", "chosen"])
def test_unlabelled_images_need_no_other_setting(photos, hub, monkeypatch, student):
    monkeypatch.setattr("parfocal.semi_supervised.comparison._costs", lambda _: (1.0, 1.0))
    monkeypatch.setattr("parfocal.tasks.common.fine_tuning._FEWEST_STEPS", 2)
    monkeypatch.setattr("parfocal.config.recipe.Recipe.DEFAULT_EPOCHS", 1)
    monkeypatch.setattr(
        "parfocal.tasks.common.search.trials.exceeded_limit", lambda *one: "slow" * (one[2].network == "test_vit")
    )
    hub.blind = {"test_resnet"}
    settings = {"named": {"model.name": "test_resnet"}, "limited": {"model.max_latency": "5 ms"}, "chosen": {}}[student]
    settings |= {"data.unlabelled": write_photos(Path("more"), per_class=14, seed=2)}
    result, recipe = trained(photos, settings)
    teacher, own, alone = result.teaching.models
    assert (teacher.network, teacher.model) == ("test_vit", "teacher/refined.safetensors")
    assert parfocal.eval(Path("run", teacher.model), photos / "val").metrics["top1"] > 0.9
    assert own.network == alone.network == recipe.model.name == ("test_vit" if student == "chosen" else "test_resnet")
    assert (recipe.data.size, recipe.model.max_latency, result.steps > 0) == (32, None, student != "chosen")
    assert recipe.unlabelled.teacher["model"]["name"] == "test_vit"
    if student == "chosen":  # whose features are the teacher's
        trained("run/recipe.yaml", output="again")
        assert worst_error(last_state("again"), last_state("run")) < 0.02


def test_a_student_that_is_better_alone_labels_the_images_itself(photos, hub, monkeypatch):
    monkeypatch.setattr("parfocal.semi_supervised.comparison._costs", lambda _: (1.0, 1.0))
    hub.blind = {"test_resnet", "test_vit"}
    settings = {
        "model.name": "cnn_mini",
        "data.size": 16,
        "train": {"steps": 30, "batch_size": 8},
        "optimizer.lr": 0.02,
    }
    result, recipe = trained(photos, settings | {"data.unlabelled": write_photos(Path("more"), per_class=6, seed=2)})
    assert (result.teaching.models[0].model, result.weights) == ("alone/model.safetensors", "raw")
    assert (recipe.unlabelled.teacher["model"]["name"], result.metrics["top1"] > 0.9) == ("cnn_mini", True)
