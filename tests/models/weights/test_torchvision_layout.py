"""timm's networks, filled with torchvision's weights, give torchvision's outputs."""

import pytest
import torch
from safetensors.torch import save_file
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

from parfocal.models.building import build_network
from parfocal.models.heads import head_modules
from parfocal.models.weights.pretrained import named_weights
from parfocal.models.weights.state_dict import load_weights

SWIN = {"patch_size": [4, 4], "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": [4, 4]}
OUR_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
FAMILIES = {
    "efficientnet_b0": (models.efficientnet_b0, {}),
    "tf_mobilenetv3_small_100": (models.mobilenet_v3_small, {}),
    "mobilenetv3_small_100": (models.mobilenet_v3_small, {}),
    "regnety_004": (models.regnet_y_400mf, {}),
    "convnext_tiny": (
        lambda **head: models.ConvNeXt(
            [CNBlockConfig(8, width, 1) for width in (8, 8, 8, None)], layer_scale=1, **head
        ),
        {"depths": [1] * 4, "dims": [8] * 4},
    ),
    "vit_base_patch16_224": (
        lambda **head: models.VisionTransformer(32, 16, 2, 2, 8, 32, **head),
        {"embed_dim": 8, "depth": 2, "num_heads": 2},
    ),
    "swin_tiny_patch4_window7_224": (lambda **head: models.SwinTransformer(**SWIN, **head), OUR_SWIN),
    "swinv2_tiny_window8_256": (
        lambda **head: models.SwinTransformer(
            **SWIN, block=SwinTransformerBlockV2, downsample_layer=PatchMergingV2, **head
        ),
        OUR_SWIN,
    ),
}


@torch.no_grad()
def assert_same_outputs(theirs, name, args, size=32):
    images = torch.randn(4, 3, size, size)
    for parameter in theirs.parameters():
        parameter.add_(torch.randn_like(parameter) / 50)
    for module in theirs.modules():  # with its first statistics, a deep network's output ignores the image
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    theirs.train()(torch.randn(8, 3, size, size))
    save_file(theirs.state_dict(), "w.safetensors")
    weights = named_weights("w.safetensors").in_network(name, download=False)
    ours = build_network(name, weights.network_args | args, 3, (3, size, size))
    assert load_weights(ours, weights.fetch(), head_modules(ours, 3), "w", keep_head=True)
    expected = theirs.eval()(images)
    assert expected.std(0).min() > 1e-3
    torch.testing.assert_close(ours.eval()(images), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_torchvisions_outputs(name, messages):
    torch.manual_seed(0)
    make, args = FAMILIES[name]
    assert_same_outputs(make(num_classes=3), name, args)
    assert messages == []
