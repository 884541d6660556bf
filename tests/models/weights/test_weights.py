import argparse
import copy
import functools
import http.server
import json
import threading
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.models.norm_statistics import measuring_norm_inputs, rebase_norms
from parfocal.training.setup.assembly import assemble

from support import TINY_CNN, TINY_VIT, VIT_SHAPE, assert_identical, logged, write_photos


def started_from(weights, base=TINY_CNN, source="synthetic", **more):
    overrides = (
        base | {"model.pretrained": str(weights)} | {key.replace("__", "."): value for key, value in more.items()}
    )
    return assemble(load_recipe(source, overrides))


@pytest.fixture
def stored():
    network = timm.create_model("cnn_mini", widths=[8, 8, 8], num_classes=7)
    return {name: torch.rand(t.shape) if t.is_floating_point() else t for name, t in network.state_dict().items()}


def backbone(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("head")}


@pytest.mark.parametrize("wrapping", ["safetensors", "plain", "checkpoint", "ddp"])
def test_files_fill_the_backbone_and_get_a_new_head(stored, wrapping):
    if wrapping == "safetensors":
        save_file(stored, "w")
    else:
        checkpoint = {"state_dict": stored, "epoch": 3, "args": argparse.Namespace(lr=1)}
        torch.save(
            {"plain": stored, "checkpoint": checkpoint, "ddp": {f"module.{n}": t for n, t in stored.items()}}[wrapping],
            "w",
        )
    assembly = started_from("w")
    assert_identical(backbone(assembly.task.network.state_dict()), backbone(stored))
    assert (assembly.recipe.model.new_head, assembly.recipe.classify.fit_head) == (True, True)


def test_a_head_that_fits_is_kept_unless_a_new_one_is_asked_for(stored):
    save_file(stored, "w.safetensors")
    kept = started_from("w.safetensors", data__synthetic__classes=7)
    assert_identical(kept.task.network.state_dict(), stored)
    assert kept.recipe.classify.fit_head is False
    renewed = started_from("w.safetensors", data__synthetic__classes=7, model__new_head=True)
    assert not torch.equal(renewed.task.network.head.weight, stored["head.weight"])
    with pytest.raises(BadInputError, match="no head for 10 classes"):
        started_from("w.safetensors", model__new_head=False)


def test_a_prefix_is_found_or_named(stored):
    torch.save({f"encoder.backbone.{name}": tensor for name, tensor in stored.items()}, "w.pth")
    for prefix in ("", "encoder.backbone"):
        network = started_from("w.pth", model__prefix=prefix).task.network
        assert_identical(backbone(network.state_dict()), backbone(stored))


def test_weights_that_fill_only_part_are_refused(stored):
    del stored["blocks.2.conv.weight"]
    save_file(stored, "w.safetensors")
    with pytest.raises(BadInputError, match=r"leave 1 of .* unfilled: blocks.2.conv.weight"):
        started_from("w.safetensors")


class MakesFile:
    def __reduce__(self):
        return Path.touch, (Path("made-by-pickle"),)


def test_pickled_code_is_never_run(stored):
    torch.save({"state_dict": stored, "extra": MakesFile()}, "w.pth")
    with pytest.raises(BadInputError, match="never runs pickled code"):
        started_from("w.pth")
    assert not Path("made-by-pickle").exists()
    Path("junk.pth").write_text("<html>")
    with pytest.raises(BadInputError, match="damaged"):
        started_from("junk.pth")


def test_position_embeddings_and_channels_are_adapted_as_timm_does():
    save_file(timm.create_model("vit_tiny_patch16_224", img_size=16, **VIT_SHAPE).state_dict(), "w.safetensors")
    ours = started_from("w.safetensors", TINY_VIT, data__size=[24, 32], data__channels=1).task.network
    overlay = {"file": "w.safetensors", "custom_load": False}
    theirs = timm.create_model(
        "vit_tiny_patch16_224", True, pretrained_cfg_overlay=overlay, img_size=(24, 32), in_chans=1, **VIT_SHAPE
    )
    assert_identical(backbone(ours.state_dict()), backbone(theirs.state_dict()))


def test_a_run_gives_its_network_its_preprocessing_and_its_head_only_for_its_own_classes(run, photos):
    same = started_from(run.run, {"evaluate.calibrate": False}, photos)
    assert (same.recipe.model.name, same.recipe.data.size, same.recipe.data.crop_fraction) == (
        "cnn_mini",
        (16, 16),
        0.8,
    )
    assert_identical(same.task.network.state_dict(), load_file(run.run / "model.safetensors"))
    assert started_from(run.run, {}, write_photos(Path("d"), 2, classes="xyz")).recipe.model.new_head is True


def test_a_url_is_downloaded_once_and_a_missing_one_is_explained(stored, tmp_path):
    torch.save(stored, "w.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            started_from(f"{address}/w.pth")
            with pytest.raises(BadInputError, match=r"Cannot download the weights .*404"):
                started_from(f"{address}/gone.pth")
        finally:
            server.shutdown()
    assert_identical(backbone(started_from(f"{address}/w.pth").task.network.state_dict()), backbone(stored))


def test_hub_weights_that_cannot_be_downloaded_leave_nothing_behind(photos):
    with pytest.raises(BadInputError, match=r"Cannot download the weights hf-hub:timm/test_resnet.*pretrained=false"):
        parfocal.train(photos, ["model.name=test_resnet"], output="run")
    assert not Path("run").exists()


def test_a_hub_model_predicts_and_starts_a_run(stored, photos, monkeypatch):
    save_file(stored, "model.safetensors")
    config = {
        "architecture": "cnn_mini",
        "num_classes": 7,
        "label_names": list("abcdefg"),
        "model_args": {"widths": [8, 8, 8]},
    }
    Path("config.json").write_text(json.dumps(config | {"pretrained_cfg": {"input_size": [3, 20, 20]}}))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, filename, revision: filename)
    assert parfocal.predict("hf-hub:someone/net", photos / "val/red/0.jpg").predictions[0].label in "abcdefg"
    assembly = started_from("hf-hub:someone/net", {})
    assert (assembly.recipe.model.name, assembly.recipe.data.size) == ("cnn_mini", 20)
    assert_identical(backbone(assembly.task.network.state_dict()), backbone(stored))
    for classes, is_new in (("abcdefg", False), ("tuvwxyz", True)):
        write_photos(Path(classes), 1, classes=classes)
        assert started_from("hf-hub:someone/net", {}, classes).recipe.model.new_head is is_new


def test_the_head_is_fitted_before_update_0_on_frozen_features_and_checkpointed(run, photos):
    settings = {"model.pretrained": run.run, "model.new_head": True, "train.steps": 2, "checkpoint.keep": "all"}
    result = parfocal.train(photos, TINY_CNN | settings | {"train.stop_at": 0}, output="fitted")
    assert (result.steps, logged("fitted", "eval")[0]["metrics"]["top1"]) == (0, 1.0)
    assert Path("fitted/checkpoints/step-00000000").is_dir()
    before, after = (parfocal.embed(model, photos / "val").embeddings for model in (run.run, "fitted"))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


def test_rebased_norms_compute_in_training_what_they_did_in_evaluation():
    torch.manual_seed(0)
    network, images = timm.create_model("cnn_mini", widths=[8, 8, 8]).double(), 3 + torch.randn(12, 3, 16, 16).double()
    parts, expected = [], network.eval()(images)
    for part in images.split(5):
        with measuring_norm_inputs(network) as moments, torch.no_grad():
            network(part)
        parts.append(moments)
    assert not torch.allclose(copy.deepcopy(network).train()(images), expected, atol=0.01)
    rebase_norms(network, parts)
    torch.testing.assert_close(network.eval()(images), expected)
    torch.testing.assert_close(network.train()(images), expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.name": "resnet81"}, "Did you mean 'resnet18'"),
        ({"model.name": "resnet18.nope"}, "It has: .*resnet18.a1_in1k"),
        ({"model.pretrained": True}, "no weights of its own"),
        ({"model.pretrained": "absent.pth"}, "does not exist"),
        ({"model.args": {"width": 3}}, "cannot be built.*width"),
        ({"model.args": {"num_classes": 3}}, "the data gives 10"),
        ({"model.name": "support.user_code:wrong_width", "model.args": {}}, r"logits of shape \(2, 10\)"),
        ({"model.args": {"img_size": "abc"}}, "img_size should be"),
        ({"augment.policy": "rand-mx"}, "is unknown"),
        ({"classify.class_weights": [0] * 10}, "all 0"),
        ({"model.name": "no_such_package:net"}, "cannot import"),
    ],
)
def test_a_wrong_model_is_explained(overrides, message):
    with pytest.raises(BadInputError, match=message):
        assemble(load_recipe("synthetic", TINY_CNN | overrides))
