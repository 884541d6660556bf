"""Training checkpoints as other programs save them, in one file or in shards."""

import argparse
import collections
import enum
import functools
import json
import os
import sys
import types
from pathlib import Path

import httpx
import pytest
import timm
import torch
from huggingface_hub import errors
from safetensors.torch import save_file
from torch.optim.swa_utils import AveragedModel

from parfocal import BadInputError
from parfocal.models.weights.pretrained import named_weights
from parfocal.models.weights.state_dict import load_weights

from support import assert_identical


def network():
    return timm.create_model("resnet18", layers=(1, 1, 1, 1), channels=(8, 8, 8, 8), num_classes=3)


def loaded(file, **options):
    load_weights(own := network(), Path(file), ["fc"], file, keep_head=True, **options)
    return own.state_dict()


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def averaged(tensors, steps):
    (model := AveragedModel(network())).module.load_state_dict(tensors)
    model.n_averaged.fill_(steps)
    return model.state_dict()


def trained(tensors):
    return {name: tensors[name] for name, _ in network().named_parameters()}


@pytest.fixture(scope="module")
def right():
    return network().state_dict()


@pytest.fixture(scope="module")
def other():
    return network().state_dict()


LAYOUTS = {
    "timm": lambda a, b: {"state_dict": b, "state_dict_ema": under("module.", a)},
    "AveragedModel": lambda a, b: {"model": b, "smooth": averaged(a, 5)},
    "MMEngine": lambda a, b: {"state_dict": a, "ema_state_dict": under("module.", b) | {"steps": torch.tensor(5)}},
    "WeightAveraging": lambda a, b: {
        "current_model_state": under("net.", b),
        "state_dict": under("net.", a),
        "averaging_state": {"n_averaged": torch.tensor(5)},
    },
    "Lightning": lambda a, b: {"state_dict": under("net.", b) | under("netEMA._orig_mod.", a)},
    "ema-pytorch": lambda a, b: under("ema.online_model.", b) | under("ema.ema_model.", a),
    "parameters": lambda a, b: {"model": b, "ema": trained(a)},
    "list": lambda a, b: {"model": b, "ema": {"decay": 0.9, "shadow_params": list(trained(a).values())}},
    "DINO": lambda a, b: {"student": under("module.backbone.", b), "teacher": under("backbone.", a)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_average_or_the_teacher_is_taken_and_a_prefix_gives_the_other(layout, right, other, messages):
    torch.save(LAYOUTS[layout](right, other), "w.pth")
    assert_identical(loaded("w.pth"), right)
    (message,) = messages
    assert ("the teacher" if layout == "DINO" else "the average") in message
    assert_identical(loaded("w.pth", prefix=message.partition("model.prefix=")[2]), other)


def test_an_average_of_no_steps_and_a_deeper_teacher_are_passed_over(right, other):
    deeper = timm.create_model("resnet18", layers=(2, 1, 1, 1), channels=(8, 8, 8, 8), num_classes=3).state_dict()
    torch.save({"model": right, "model_ema": averaged(other, 0), "teacher": deeper}, "w.pth")
    assert_identical(loaded("w.pth"), right)


def test_one_network_is_found_under_any_prefix_and_two_are_asked_about(right, other):
    torch.save(under("encoder.trunk.", right) | under("alias.", right), "one.pth")
    assert_identical(loaded("one.pth"), right)
    torch.save({"state_dict": under("left.", right) | under("right.", other)}, "two.pth")
    with pytest.raises(BadInputError, match=r"several networks that fit: state_dict\.left.*state_dict\.right"):
        loaded("two.pth")


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_settings_of_any_class_are_passed_over_and_nothing_is_imported(right, options, monkeypatch):
    def own(name, *bases, **members):
        return type(name.rpartition(".")[2], bases, {"__module__": "project", "__qualname__": name, **members})

    Path("project.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "project", module := types.ModuleType("project"))
        module.Settings, module.Sizes = own("Settings", dict, Inner=own("Settings.Inner")), own("Sizes", list)
        module.Mode = enum.Enum("Mode", "FAST", module="project", qualname="Mode")
        settings = module.Settings(data=Path("photos"), sizes=module.Sizes([1, 2]), inner=module.Settings.Inner())
        settings |= {module.Mode.FAST: collections.defaultdict(list, a=[1]), "flags": argparse.Namespace(lr=1)}
        settings |= {"mean": torch.ones(3).numpy(), "make": functools.partial(torch.optim.SGD, lr=1)}
        settings |= {"loss": torch.nn.Linear(1, 1), "parent": settings, "tags": {Path("a")}}
        torch.save({"state_dict": under("model.", right), "hyper_parameters": settings}, "last.ckpt", **options)
    assert_identical(loaded("last.ckpt", prefix="model"), right)
    assert not Path("imported").exists()


def test_a_call_and_a_whole_network_are_refused(right):
    class Call:
        def __reduce__(self):
            return os.makedirs, ("made",)

    for content, name in (({"state_dict": right, "hook": Call()}, "os.makedirs"), (network(), "timm.*ResNet")):
        torch.save(content, "w.pth")
        with pytest.raises(BadInputError, match=f"asks to import {name}"):
            loaded("w.pth")
    assert not Path("made").exists()


@pytest.fixture
def folder(right):
    """A hub model in two shards."""
    Path("net").mkdir()
    places = {name: f"model-0000{1 + place % 2}-of-00002.safetensors" for place, name in enumerate(right)}
    for shard in set(places.values()):
        save_file({name: right[name] for name in right if places[name] == shard}, f"net/{shard}")
    Path("net/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    Path("net/config.json").write_text(json.dumps({"architecture": "resnet18"}))
    return Path("net")


def serve(monkeypatch, folder, error):
    def download(name, filename, revision):
        if not (folder / filename).exists():
            raise error
        Path("cache").mkdir(exist_ok=True)
        Path("cache", filename).write_bytes((folder / filename).read_bytes())
        return f"cache/{filename}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)


def test_shards_are_read_from_the_hub_and_from_disk(folder, right, monkeypatch):
    serve(monkeypatch, folder, errors.EntryNotFoundError("404"))
    for where in ("hf-hub:someone/net", "net", *map(str, folder.glob("model*"))):
        assert_identical(loaded(named_weights(where).fetch()), right)
    assert named_weights("net").network == "resnet18"
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(BadInputError, match=r"lists the shard model-00002-of-00002\.safetensors"):
        loaded(named_weights("net").fetch())


def test_offline_a_cached_bin_is_read(right, monkeypatch):
    serve(monkeypatch, Path(), errors.LocalEntryNotFoundError("offline"))
    Path("config.json").write_text(json.dumps({"architecture": "resnet18"}))
    with pytest.raises(BadInputError, match=r"Cannot download .*offline"):
        named_weights("hf-hub:someone/net").fetch()
    torch.save(right, "pytorch_model.bin")
    assert_identical(loaded(named_weights("hf-hub:someone/net").fetch()), right)


def test_a_gated_model_is_named_as_gated(monkeypatch):
    response = httpx.Response(403, request=httpx.Request("HEAD", "http://127.0.0.1"))
    serve(monkeypatch, Path(), errors.GatedRepoError("403", response=response))
    with pytest.raises(BadInputError, match=r"hf-hub:someone/net is a gated model.*hf auth login"):
        named_weights("hf-hub:someone/net")
