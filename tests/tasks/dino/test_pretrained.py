"""Going on from published weights, and from runs that began before there were versions."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import yaml
from safetensors.torch import load_file, save_file

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.training.setup.assembly import assemble

from support import TINY_DINO, VIT_SHAPE, Bench, assert_identical, last_state, logged

DINOV2, SHAPE = "vit_small_patch14_dinov2", VIT_SHAPE | {"depth": 2}
SMALL = {key: value for key, value in TINY_DINO.items() if not key.startswith("model.")}
FROM_FILE = SMALL | {"model.name": DINOV2, "model.args": SHAPE, "model.pretrained": "published/model.safetensors"}


@pytest.fixture(autouse=True)
def published():
    """A folder as timm's hub has it, with a tiny network."""
    torch.manual_seed(0)
    weights = timm.create_model(DINOV2, img_size=16, **SHAPE | {"init_values": 1.0}).state_dict()
    Path("published").mkdir()
    save_file(weights, "published/model.safetensors")
    config = {"architecture": DINOV2, "model_args": SHAPE, "pretrained_cfg": {"input_size": [3, 16, 16]}}
    Path("published/config.json").write_text(json.dumps(config))
    return weights


def resolved(source, settings):
    return assemble(load_recipe(source, settings), download=False, trust_code=True).recipe


@pytest.mark.parametrize(
    ("source", "settings", "version"),
    [
        ("synthetic", FROM_FILE, 2),
        ("synthetic", SMALL | {"model.pretrained": "published"}, 2),
        ("synthetic", FROM_FILE | {"model.pretrained": True}, 2),
        ("synthetic", FROM_FILE | {"model.name": "vit_small_patch14_reg4_dinov2.lvd142m", "model.pretrained": True}, 2),
        ("synthetic", FROM_FILE | {"model.name": "auto", "model.pretrained": f"hf-hub:timm/{DINOV2}.lvd142m"}, 2),
        ("synthetic", FROM_FILE | {"dino.version": 1}, 1),
        ("synthetic", FROM_FILE | {"model.pretrained": False}, 1),
        ("synthetic", FROM_FILE | {"model.name": "vit_small_patch16_224.dino", "model.pretrained": True}, 1),
        ("dino-vit-small", FROM_FILE | {"data.train": "synthetic"}, 1),
    ],
)
def test_version_2_is_the_default_from_dinov2s_weights(source, settings, version):
    assert resolved(source, settings).dino.version == version


def test_so_it_is_in_the_transformers_layout():
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    Path("config.json").write_text(json.dumps({"model_type": "dinov2", **sizes}))
    Path("preprocessor_config.json").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.hf_hub_download", lambda name, filename, revision: filename)
        assert resolved("synthetic", SMALL | {"model.pretrained": "hf-hub:someone/net"}).dino.version == 2


@pytest.mark.parametrize(("size", "sizes"), [("auto", (224, (98, 98))), (518, (518, (224, 224)))])
def test_dinov2_trains_at_its_published_crop_sizes(size, sizes):
    settings = {"model.pretrained": True, "model.args": SHAPE | {"patch_size": 14}, "data.size": size}
    recipe = resolved("synthetic", FROM_FILE | settings)
    assert (recipe.data.size, recipe.dino.views.local_size) == sizes


@pytest.mark.parametrize("version", [1, 2])
def test_new_heads_learn_alone_and_then_faster_than_the_backbone(published, version):
    bench = Bench(FROM_FILE | {"dino.version": version, "train.steps": 10, "dino.head.freeze": 0})
    changes = [bench.change(step) for step in range(2)]
    assert changes[1]["dino_head.last_layer.weight"].any()
    for placed in bench.executor.placed.values():
        assert_identical({name: placed.network.state_dict()[name] for name in published}, published)
    rate, change = bench.assembly.optimization.lr(2), bench.change(2)
    # Adam's first step is as long as the rate.
    steps = [float(change[f"{layer}.bias"].abs().max()) for layer in ("patch_embed.proj", "blocks.0.mlp.fc1", "norm")]
    assert steps == pytest.approx([rate * 0.9**3, rate * 0.9**2, rate * 0.9], rel=0.02)
    assert change["dino_head.mlp.layers.4.bias"].abs().max() > 5 * rate


def test_what_is_set_stays_and_the_resolved_recipe_repeats_itself():
    own = {"optimizer.layer_decay": 1, "dino.teacher_momentum": 0.996, "dino.freeze_backbone": 0, "optimizer.lr": 0.1}
    recipe = resolved("synthetic", FROM_FILE | own)
    found = recipe.optimizer.layer_decay, recipe.dino.teacher_momentum, recipe.dino.freeze_backbone
    assert (*found, recipe.optimizer.rules) == (1, 0.996, 0, ())
    usual = resolved("synthetic", FROM_FILE)
    assert "auto" not in json.dumps(usual.as_tree()["dino"])
    assert resolved(usual.as_tree(), {}) == usual


def test_the_backbones_rate_stops_growing_with_the_batch():
    rates = [resolved("synthetic", FROM_FILE | {"train.batch_size": size}).optimizer.lr for size in (64, 256, 1024)]
    assert rates == [1.25e-5, 5e-5, 5e-5]


WRECKING = {"optimizer.lr": 2.0, "dino.teacher_momentum": 0, "train.steps": 5, "evaluate.every": 0}


def test_the_labels_of_the_training_images_keep_a_wrecked_backbone_from_being_deployed(photos, published):
    result = parfocal.train(photos / "train", FROM_FILE | WRECKING | {"data.discover": False})
    before, after = (entry["metrics"]["knn_top1"] for entry in logged(result.run, "eval"))
    assert result.metrics["knn_top1"] == before > after
    assert_identical(load_file(result.run / "model.safetensors"), published)
    assert (result.estimate, "matched with each other" in result.no_estimate) == (None, True)


def test_check_does_not_take_those_images_for_a_leak(photos):
    shutil.copytree(photos / "train", "own")
    assert parfocal.check("own", FROM_FILE) == parfocal.check("own", FROM_FILE | {"data.val": 0})


@pytest.mark.parametrize(
    ("settings", "train", "val"),
    [
        ({}, 36, 36),
        ({"dino.knn.gallery_samples": 30}, 33, 3),
        ({"data.val": 0}, 36, 0),
        ({"model.pretrained": False}, 36, 0),
    ],
)
def test_which_training_images_are_scored(photos, settings, train, val):
    shutil.copytree(photos / "train", "own")
    samples = parfocal.train("own", FROM_FILE | settings, dry_run=True).samples
    assert (samples["train"], samples["val"]) == (train, val)


def test_without_labels_the_user_hears_that_nothing_is_checked(photos, messages):
    shutil.copytree(photos / "train/red", "flat")
    assert parfocal.train("flat", FROM_FILE | {"train.steps": 1}).metrics == {}
    assert sum("nothing checks that training improves" in message for message in messages) == 1


@pytest.mark.parametrize("val", ["auto", 0], ids=["scored", "not scored"])
def test_moved_images_are_scored_as_when_the_run_began(photos, val):
    shutil.copytree(photos / "train", "own")
    settings = FROM_FILE | {"train.steps": 2, "evaluate.every": 0}
    parfocal.train("own", settings | {"train.stop_at": 1, "data.val": val}, output="run")
    result = parfocal.train(Path("own").rename("moved"), settings, output="run", resume=True)
    assert (result.steps, bool(result.metrics)) == (2, val == "auto")


def as_before_versions(run, unset):
    """Rewrite a run's recipes as they were stored then. `unset` has the defaults that nobody had asked for."""
    record, recipe = json.loads((run / "run.json").read_text()), yaml.safe_load((run / "recipe.yaml").read_text())
    record["requested"]["optimizer"] |= {"lr": "auto", "layer_decay": 1.0}
    record["requested"]["dino"] |= unset
    for tree in (record["requested"], recipe):
        for key in ("version", "freeze_backbone", "patch_weight", "mask_ratio", "koleo_weight"):
            del tree["dino"][key]
    (run / "run.json").write_text(json.dumps(record))
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def test_an_earlier_run_from_dinov2s_weights_stays_version_1(photos):
    settings = FROM_FILE | {"train.steps": 4, "evaluate.every": 0}
    then = {"dino.version": 1, "dino.freeze_backbone": 0, "optimizer.layer_decay": 1, "optimizer.lr": 1e-3}
    parfocal.train(photos, settings | then, output="whole")
    parfocal.train(photos, settings | then | {"train.stop_at": 1}, output="parts")
    as_before_versions(Path("parts"), {"teacher_temperature": 0.04, "temperature_warmup": 0, "teacher_momentum": 0.996})
    for name in ("by its folder", "by its command"):
        shutil.copytree("parts", name)
    parfocal.train("by its folder", {"train.stop_at": None}, resume=True)
    parfocal.train(photos, settings, output="by its command", resume=True)
    parfocal.train("parts/recipe.yaml", {"train.stop_at": None}, output="anew")
    for name in ("by its folder", "by its command", "anew"):
        assert_identical(last_state(name), last_state("whole"))
