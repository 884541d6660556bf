"""Hub models in the Transformers layout, against that library's arithmetic written out."""

import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.inference.source import find_model
from parfocal.training.setup.assembly import assemble

from support import assert_identical

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4, "intermediate_size": 32}
LAYER = "encoder.layer.0."
NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


@pytest.fixture
def publish(monkeypatch):
    def write(config, tensors):
        Path("config.json").write_text(json.dumps(config))
        Path("preprocessor_config.json").write_text(json.dumps({"size": 8}))
        save_file(tensors, "model.safetensors")
        return "hf-hub:someone/net"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, filename, revision: filename)
    return write


def transformer(kind, images):
    """Makes up each tensor as it is needed, and returns them with the class token."""
    tensors = {}

    def made(name, *shape):
        return tensors.setdefault(name, torch.randn(shape))

    def linear(name, x, width=8):
        return functional.linear(x, made(f"{name}.weight", width, x.shape[-1]), made(f"{name}.bias", width))

    def norm(name, x):
        return functional.layer_norm(x, [8], made(f"{name}.weight", 8), made(f"{name}.bias", 8))

    def scale(number):
        return made(f"{LAYER}layer_scale{number}.lambda1", 8) if kind == "dinov2" else 1

    before, after, up, down = (LAYER + name for name in NAMES[kind])
    projection = "embeddings.patch_embeddings.projection"
    x = functional.conv2d(images, made(f"{projection}.weight", 8, 3, 4, 4), made(f"{projection}.bias", 8), stride=4)
    x = torch.cat([made("embeddings.cls_token", 1, 1, 8), x.flatten(2).mT], 1)
    x = x + made("embeddings.position_embeddings", 1, 5, 8)
    q, k, v = (linear(f"{LAYER}attention.attention.{part}", norm(before, x)) for part in ("query", "key", "value"))
    x = x + scale(1) * linear(f"{LAYER}attention.output.dense", (q @ k.mT / 8**0.5).softmax(2) @ v)
    x = x + scale(2) * linear(down, functional.gelu(linear(up, norm(after, x), 32)))
    return tensors, norm("layernorm", x)[:, 0]


@pytest.mark.parametrize("kind", NAMES)
def test_a_transformer_computes_the_same_for_every_task(publish, kind):
    torch.manual_seed(0)
    images = torch.randn(1, 3, 8, 8)
    tensors, expected = transformer(kind, images)
    name = publish({"model_type": kind, **SIZES}, {f"{kind}.{name}": tensor for name, tensor in tensors.items()})
    torch.testing.assert_close(find_model(name).load_network()(images)[0], expected, atol=1e-4, rtol=1e-4)
    for task in ("classify", "dino"):
        network = assemble(load_recipe("synthetic", {"task": task, "model.pretrained": name})).task.network.eval()
        torch.testing.assert_close(network.forward_features(images)[:, 0], expected, atol=1e-4, rtol=1e-4)


def test_a_resnet_is_filled_by_name(publish):
    def theirs(name):
        module, _, tensor = name.rpartition(".")
        *place, last = module.replace("downsample.0", "conv0").replace("downsample.1", "bn0").split(".")
        part = f"{'convolution' if last.startswith('conv') else 'normalization'}.{tensor}"
        if not place:
            return f"resnet.embedder.embedder.{part}"
        inner = "shortcut" if last[-1] == "0" else f"layer.{int(last[-1]) - 1}"
        return f"resnet.encoder.stages.{int(place[0][-1]) - 1}.layers.{place[1]}.{inner}.{part}"

    stock = timm.create_model("resnet18", num_classes=0).state_dict()
    stock = {name: torch.rand(tensor.shape) for name, tensor in stock.items() if tensor.ndim}
    config = {"model_type": "resnet", "layer_type": "basic", "depths": [2, 2, 2, 2]}
    loaded = find_model(publish(config, {theirs(name): t for name, t in stock.items()})).load_network().network
    assert_identical({name: tensor for name, tensor in loaded.state_dict().items() if tensor.ndim}, stock)


def test_another_family_is_refused_by_name(publish):
    with pytest.raises(BadInputError, match="swin"):
        find_model(publish({"model_type": "swin"}, {}))


def test_positions_are_resized_without_antialiasing(publish):
    tensors, _ = transformer("dinov2", torch.zeros(1, 3, 8, 8))
    tensors["embeddings.position_embeddings"] = positions = torch.randn(1, 26, 8)
    network = find_model(publish({"model_type": "dinov2", **SIZES}, tensors)).load_network().network
    expected = functional.interpolate(positions[:, 1:].mT.view(1, 8, 5, 5), (2, 2), mode="bicubic")
    torch.testing.assert_close(network.pos_embed[:, 1:], expected.flatten(2).mT)
