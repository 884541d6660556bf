"""Weights of MMPretrain, Paddle and torchvision load, and the changes to timm's networks that their recipes need."""

import os
import pickle
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torchvision

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.models.building import build_network
from parfocal.training.setup.assembly import assemble

from support import TINY_FACES, TINY_VIT, VIT_SHAPE

SMALL_RESNET = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8]}


def started(settings, weights=False):
    recipe = load_recipe(
        "synthetic", settings | {"model.pretrained": weights, "data.val": 0, "data.synthetic.classes": 3}
    )
    return assemble(recipe).task.network.eval()


def scrambled(network):
    torch.manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 20)
    return network.eval()


def renamed(tensors, rules):
    for pattern, replacement in rules.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def assert_same_function(ours, theirs, size):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(ours(images), theirs(images))


MMPRETRAIN_NAMES = {
    "vit": (
        TINY_VIT | {"model.args": VIT_SHAPE | {"head_hidden": 10}},
        {r"blocks": "layers", r"norm(\d)": r"ln\1", r"^norm": "ln1", r"embed\.proj": "embed.projection"}
        | {"mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1", r"^(?!head)": "backbone."}
        | {r"^head\.": "head.layers.head.", "head_drop.hidden": "head.layers.pre_logits"},
    ),
    "resnet": (
        {"model.name": "resnet50d", "model.args": SMALL_RESNET, "data.size": 16},
        {r"^conv1\.0": "stem.0.conv", r"^conv1\.1": "stem.0.bn", r"^conv1\.3": "stem.1.conv", r"^conv1\.4": "stem.1.bn"}
        | {r"^conv1\.6": "stem.2.conv", r"^bn1": "stem.2.bn", r"(layer1.0.downsample).1": r"\1.0"}
        | {r"(layer1.0.downsample).2": r"\1.1", r"^(?!fc)": "backbone.", "^fc": "head.fc"},
    ),
}


@pytest.mark.parametrize("family", MMPRETRAIN_NAMES)
def test_an_mmengine_checkpoint_loads_without_mmengine(family, monkeypatch):
    settings, rules = MMPRETRAIN_NAMES[family]
    theirs = scrambled(started(settings))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mmengine", types.ModuleType("mmengine"))
        patch.setitem(sys.modules, "mmengine.logging", module := types.ModuleType("mmengine.logging"))
        module.HistoryBuffer = type("HistoryBuffer", (), {"__module__": module.__name__})
        (history := module.HistoryBuffer()).values = torch.ones(3).numpy()
        torch.save({"state_dict": renamed(theirs.state_dict(), rules), "message_hub": {"loss": history}}, "epoch_1.pth")
    assert_same_function(started(settings, "epoch_1.pth"), theirs, 16)


@pytest.mark.parametrize("settings", [TINY_FACES, TINY_VIT], ids=["iresnet", "vit"])
def test_paddles_weights_load_without_paddle(settings):
    theirs = scrambled(started(settings))
    tensors = {name: t.T if t.ndim == 2 else t for name, t in theirs.state_dict().items() if "tracked" not in name}
    rules = {"running_mean": "_mean", "running_var": "_variance", r"prelu\.weight": "prelu._weight"}
    arrays = {name: tensor.numpy() for name, tensor in renamed(tensors, rules).items()}
    Path("best.pdparams").write_bytes(pickle.dumps(arrays | {"StructuredToParameterName@@": {"a": "b"}}, protocol=4))
    assert_same_function(started(settings, "best.pdparams"), theirs, settings["data.size"])


@pytest.mark.parametrize("name", ["best.pdparams", "best.pth"])
def test_pickled_code_is_refused(name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    with Path(name).open("wb") as file:
        (torch.save if name.endswith("pth") else pickle.dump)({"weight": MakesAFolder()}, file)
    with pytest.raises(BadInputError, match=r"asks to import \w+\.mkdir"):
        started(TINY_VIT, name)
    assert not Path("made").exists()


def test_the_recipe_gets_torchvisions_epsilon():
    torch.save(torchvision.models.mobilenet_v3_small().state_dict(), "w.pth")
    settings = {"model.name": "mobilenetv3_small_100", "model.pretrained": "w.pth", "data.size": 32}
    assert assemble(load_recipe("synthetic", settings)).metadata.network_args == {"bn_eps": 1e-3}


def test_torchvisions_mobilenetv2_loads():
    theirs = scrambled(torchvision.models.mobilenet_v2(num_classes=3))
    torch.save(theirs.state_dict(), "mobilenet.pth")
    assert_same_function(started({"model.name": "mobilenetv2_100", "data.size": 32}, "mobilenet.pth"), theirs, 32)


@pytest.mark.parametrize(
    ("name", "args", "side"),
    [("resnet18", SMALL_RESNET | {"small_stem": True}, 4), ("mobilenetv2_035", {"stage_strides": [1, 2, 2, 1, 2]}, 4)],
)
def test_strides_are_changed(name, args, side):
    assert (
        build_network(name, args, 3, (3, 32, 32)).forward_features(torch.zeros(2, 3, 32, 32)).shape[2:] == (side,) * 2
    )


def test_tiles_are_one_image_in_training_and_each_keeps_its_own_output():
    plain, tiled = (build_network("resnet18", SMALL_RESNET | more, 3, (3, 64, 64)) for more in ({}, {"tiles": [1, 2]}))
    tiled.load_state_dict(plain.state_dict())
    images = torch.randn(4, 3, 64, 64)
    halves = plain.forward_features(torch.cat([images[0::2], images[1::2]], 3)).chunk(2, 3)
    wanted = torch.stack([plain.forward_head(half) for half in halves], 1).flatten(0, 1)
    torch.testing.assert_close(tiled(images), wanted)
    assert_same_function(tiled.eval(), plain.eval(), 64)
