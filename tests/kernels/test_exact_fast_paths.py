"""No fast path changes what a user's network computes, and `execution.fast_paths=false` turns them all off."""

import copy
import functools
from types import MethodType

import pytest
import torch
from kernels.placing import with_kernels
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import parfocal
from parfocal.kernels.feature_cache import trained_head
from parfocal.models.analysis.profile import profile_network
from parfocal.models.heads import WithEmbeddings, append_module
from parfocal.models.memory_format import settle_memory_format, to_channels_last

from support import TINY_CNN, TINY_DINO, TINY_RESNET, TINY_VIT, VIT_SHAPE, Bench, last_state, worst_error

SHAPE = VIT_SHAPE | {"depth": 2, "img_size": 8, "num_classes": 3}


def mean_of_tokens(self, images):
    return self.head(self.forward_features(images).mean(1))


def less_the_mean(_, __, tokens):
    return tokens - tokens.mean(1, keepdim=True)


class Averaging(VisionTransformer):
    forward = mean_of_tokens


class AcrossTokens(nn.LayerNorm):
    def forward(self, tokens):
        return less_the_mean(self, (), tokens)


def on_the_class(kind, method):
    return lambda _, patch: patch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda *args: method(*args)))


VIT_CHANGES = {
    "subclass": lambda vit, _: setattr(vit, "__class__", Averaging),
    "subclass with a head": lambda vit, _: (
        setattr(vit, "__class__", Averaging),
        append_module(vit, "more", nn.Tanh()),
    ),
    "forward": lambda vit, _: setattr(vit, "forward", MethodType(mean_of_tokens, vit)),
    "forward with a head": lambda vit, _: (
        setattr(vit, "forward", MethodType(mean_of_tokens, vit)),
        append_module(vit, "more", nn.Tanh()),
    ),
    "pool": lambda vit, _: setattr(vit, "pool", lambda tokens: tokens.mean(1)),
    "class of the network": on_the_class(VisionTransformer, mean_of_tokens),
    "class of the block": on_the_class(Block, lambda self, tokens: tokens + self.mlp(tokens)),
    "attention": lambda vit, _: setattr(vit.blocks[-1].attn, "forward", lambda tokens, **_: tokens.flip(1)),
    "scale": lambda vit, _: vars(vit.blocks[-1].attn).update(scale=30.0, fused_attn=False),
    "norm": lambda vit, _: setattr(vit, "norm", AcrossTokens(24)),
    "norm in the block": lambda vit, _: setattr(vit.blocks[-1], "norm2", AcrossTokens(24)),
    "shared block": lambda vit, _: vit.blocks.__setitem__(0, vit.blocks[1]),
    **{
        f"hook on {name}": lambda vit, _, name=name: vit.get_submodule(name).register_forward_hook(less_the_mean)
        for name in ("blocks", "blocks.1", "blocks.1.attn", "blocks.1.mlp.fc2", "norm")
    },
}


@pytest.mark.parametrize("change", VIT_CHANGES)
def test_a_changed_vit_keeps_its_function(change, monkeypatch):
    plain, images = VisionTransformer(**SHAPE).double(), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    VIT_CHANGES[change](plain, monkeypatch)
    fast = with_kernels(plain)
    torch.testing.assert_close(fast(images), plain(images))


def test_an_appended_module_follows_a_replaced_forward():
    vit, images = VisionTransformer(**SHAPE), torch.randn(2, 3, 8, 8)
    vit.forward = MethodType(mean_of_tokens, vit)
    expected = vit(images).sigmoid()
    append_module(vit, "more", nn.Sigmoid())
    torch.testing.assert_close(copy.deepcopy(vit)(images), expected)


def test_dinos_stock_vit_keeps_the_shortcut():
    assert "forward" in vars(Bench(TINY_DINO).network.blocks[-1])


@pytest.mark.parametrize(
    "change",
    [
        lambda vit: setattr(vit, "forward", MethodType(mean_of_tokens, vit)),
        lambda vit: vit.register_forward_pre_hook(lambda _, args: args[0] * 3),
        lambda vit: vit.register_forward_hook(lambda _, __, logits: -logits),
    ],
)
def test_the_deployed_logits_are_those_of_the_networks_own_call(change):
    vit, images = VisionTransformer(**SHAPE), torch.randn(2, 3, 8, 8)
    change(vit)
    torch.testing.assert_close(WithEmbeddings(vit, 3)(images)[0], vit(images))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_kernels_leave_changed_layers_alone(precision, monkeypatch):
    for machine in ("kernels.cpu_linear.mkl_is_slow", "kernels.convolution_gradients.products_gain"):
        monkeypatch.setattr(f"parfocal.{machine}", lambda: True)
    monkeypatch.setattr("parfocal.kernels.cpu_half.is_slow", lambda *_: precision == "fp16")
    layers = [nn.Conv2d(3, 32, 1, 2), nn.Conv2d(32, 32, 3), nn.ReLU6(True), weight_norm(nn.Linear(6, 6))]
    plain = nn.Sequential(*layers, nn.Linear(6, 6))
    for layer in plain[:2]:
        layer._conv_forward = MethodType(lambda self, *args: -nn.Conv2d._conv_forward(self, *args), layer)
    plain[2].forward = torch.tanh
    monkeypatch.setattr(nn.Linear, "forward", lambda self, values: values @ self.weight)
    fast = with_kernels(plain, precision)
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(fast(images), plain(images))


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="it needs oneDNN")
def test_kernels_follow_autocast_and_second_derivatives_inside_a_network(monkeypatch):
    for machine in ("cpu_linear.mkl_is_slow", "convolution_gradients.products_gain"):
        monkeypatch.setattr(f"parfocal.kernels.{machine}", lambda: True)
    plain = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
    fast = with_kernels(plain)
    images = torch.randn(2, 32, 6, 6, requires_grad=True)

    def of_penalty(network):
        (slopes,) = torch.autograd.grad(network(images).sum(), images, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), list(network.parameters()))

    torch.testing.assert_close(of_penalty(fast), of_penalty(plain), rtol=1e-3, atol=1e-3)
    with torch.autocast("cpu"):
        assert torch.equal(fast[2](images[..., :4]), plain[2](images[..., :4]))


class Counting(nn.Module):
    calls = 0

    def forward(self, features):
        self.calls += 1
        return features * self.calls


@pytest.mark.parametrize(
    ("before", "after", "is_remembered"),
    [
        (nn.ReLU(), nn.Identity(), True),
        (nn.ReLU(), nn.ReLU(inplace=True), False),
        (nn.RReLU(), nn.Identity(), False),
        (nn.AlphaDropout(), nn.Identity(), False),
        (Counting(), nn.Identity(), False),
    ],
)
def test_features_are_remembered_only_where_they_are_fixed_and_the_head_ends_the_network(before, after, is_remembered):
    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 4).requires_grad_(False), before, nn.Linear(4, 2), after)
    head = trained_head(network, profile_network(network, torch.zeros(2, 3, 2, 2)))
    assert head is (network[3] if is_remembered else None)


class Standardised(nn.Conv2d):
    def forward(self, images):
        means = self.weight.view(len(self.weight), -1).mean(1)
        return self._conv_forward(images, self.weight - means[:, None, None, None], self.bias)


class InMemoryOrder(nn.Module):
    def forward(self, maps):
        return maps.as_strided((len(maps), maps[0].numel()), (maps[0].numel(), 1))


@pytest.mark.parametrize(
    ("layers", "takes_it"),
    [([nn.Conv2d(3, 4, 3)], True), ([Standardised(3, 4, 3)], False), ([nn.Conv2d(3, 4, 3), InMemoryOrder()], False)],
)
def test_channels_last_is_for_networks_that_compute_the_same_with_it(layers, takes_it):
    network, images = nn.Sequential(*layers), torch.randn(2, 3, 5, 5)
    expected = network(images)
    settle_memory_format(network, (3, 5, 5))
    to_channels_last(network)
    assert network[0].weight.is_contiguous() != takes_it
    torch.testing.assert_close(network(images.contiguous(memory_format=torch.channels_last)), expected)


@pytest.mark.parametrize(
    "settings",
    [
        TINY_VIT | {"model.args": VIT_SHAPE, "execution.precision": "fp16"},
        TINY_CNN | {"model.args": {"widths": [32, 32, 32]}},
        TINY_CNN | {"model.freeze": "backbone"},
    ],
)
def test_without_fast_paths_the_layers_are_pytorchs_own(settings, monkeypatch):
    for machine in ("kernels.cpu_linear.mkl_is_slow", "kernels.convolution_gradients.products_gain"):
        monkeypatch.setattr(f"parfocal.{machine}", lambda: True)

    def replaced(network):
        others = [module for module in network.modules() if not isinstance(module, nn.BatchNorm2d)]
        return [module for module in others if vars(module).keys() & {"forward", "_conv_forward"}]

    plain = Bench(settings | {"execution.fast_paths": False}).network
    assert replaced(Bench(settings).network)
    assert not replaced(plain)
    assert all(weight.is_contiguous() for weight in plain.parameters())


def test_it_may_change_on_a_resume_and_serves_a_trained_model(photos, messages):
    settings = TINY_RESNET | {"train.steps": 2, "optimizer.name": "sgd", "data.size": 16, "data.val": 0}
    off = {"execution.fast_paths": False}
    parfocal.train(photos, settings, output="fast")
    parfocal.train(photos, settings | {"train.stop_at": 1}, output="mixed")
    parfocal.train(photos, settings | off, output="mixed", resume=True)
    assert worst_error(last_state("mixed"), last_state("fast")) < 1e-3

    layouts = set()
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: layouts.add(args[0].is_contiguous()) if isinstance(module, nn.Conv2d) else None
    ):
        plain = parfocal.eval("fast", photos / "val", off)
    assert layouts == {True}
    assert plain.loss == pytest.approx(parfocal.eval("fast", photos / "val").loss, rel=1e-4)
    assert not any("no effect" in message for message in messages)
