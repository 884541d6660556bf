"""Fused convolutions, norms, activations and gates against the plain modules."""

import copy
from contextlib import nullcontext

import pytest
import timm
import torch
from kernels.placing import with_kernels
from timm.layers import BatchNormAct2d
from torch import nn

import parfocal
from parfocal.config.sections.execution import Execution
from parfocal.kernels.cpu_convolution import speed_up_convolutions
from parfocal.kernels.inference import sped_up, speed_up
from parfocal.models.analysis.profile import profile_network
from parfocal.models.analysis.wiring import sole_readers
from parfocal.models.freeze import freeze, set_training

from support import TINY_CNN, Bench, worst_error

CPU, CHANNELS_LAST = torch.device("cpu"), torch.channels_last
NETWORKS = {
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "test_resnet": {"zero_init_last": False},
}
SMALL_MOBILENET = TINY_CNN | {"model.name": "mobilenetv3_small_050", "model.args": {}, "data.size": 64}


def images(count=4, side=40, dtype=torch.float64):
    values = torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return values.contiguous(memory_format=CHANNELS_LAST)


def unsettled(network, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        for part, low in ((norm.weight, 0.5), (norm.bias, -0.5), (norm.running_mean, -0.5), (norm.running_var, 0.5)):
            part.data.uniform_(low, low + 1, generator=generator)
    return network.to(dtype, memory_format=CHANNELS_LAST)


def created(name, dtype=torch.float64):
    torch.manual_seed(0)
    return unsettled(timm.create_model(name, num_classes=3, **NETWORKS[name]), dtype)


def fused(plain, dtype=torch.float64):
    set_training(plain, True)
    return with_kernels(plain, profile=profile_network(plain, images(2, dtype=dtype)))


def results(network, inputs):
    outputs = network(inputs.requires_grad_())
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad} | {"input": inputs}
    gradients = torch.autograd.grad(
        outputs.float().sin().sum() if outputs.itemsize < 4 else outputs.sin().sum(), list(trained.values())
    )
    return {"output": outputs.detach(), **dict(zip(trained, gradients, strict=True)), **dict(network.named_buffers())}


def nodes(output):
    pending, seen = [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return {type(node).__name__ for node in seen}


@pytest.mark.parametrize("statistics", ["of the batch", "frozen"])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_statistics_are_those_of_the_plain_modules(name, statistics):
    plain = created(name)
    if statistics == "frozen":
        freeze(plain, ["*.running_mean"])
    fast = fused(plain)
    assert worst_error(results(fast, images()), results(plain, images())) < 1e-8
    assert "_ConvolutionBackward" in nodes(fast(images()))
    assert ("_MomentsBackward" in nodes(fast(images()))) == (statistics != "frozen" and name != "test_resnet")


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_onednns_activations_are_pytorchs(activation, precision):
    plain = unsettled(nn.Sequential(nn.Conv2d(3, 12, 1), BatchNormAct2d(12, act_layer=activation)), torch.float32)
    fast, inputs = fused(plain, torch.float32).eval(), 5 * images(dtype=torch.float32)
    with torch.autocast("cpu") if precision == "bf16" else nullcontext(), torch.no_grad():
        found = fast(inputs)
    assert worst_error({"": found}, {"": plain.eval()(inputs).detach()}) < {"fp32": 1e-6, "bf16": 1e-2}[precision]


def test_statistics_by_covariance_lose_few_digits_on_inputs_far_from_zero():
    plain = unsettled(nn.Sequential(nn.Conv2d(3, 12, 1, bias=False), nn.BatchNorm2d(12, momentum=None), nn.Tanh()))
    inputs = images(16)[:, :1] + 0.2 * images(16) + 10  # and nearly grey
    fast = fused(copy.deepcopy(plain).float(), torch.float32)
    assert "_MomentsBackward" in nodes(copy.deepcopy(fast)(inputs.float().requires_grad_()))
    found, stock = results(fast, inputs.float()), results(copy.deepcopy(plain).float(), inputs.float())
    exact = results(plain, inputs)
    assert worst_error(found, exact) < 10 * worst_error(stock, exact)
    torch.testing.assert_close(found["output"].double(), exact["output"], rtol=0, atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 5, "padding": 2},
        {"kernel_size": 5, "stride": 2, "padding": 2},
        {"kernel_size": (3, 7), "stride": (1, 3), "padding": (1, 0)},
        {"kernel_size": 4, "padding": 3},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": 1, "groups": 1, "out_channels": 40},
    ],
)
def test_depthwise_and_pointwise_gradients_are_pytorchs(geometry, dtype):
    plain = nn.Conv2d(20, **{"out_channels": 20, "groups": 20} | geometry).to(dtype, memory_format=CHANNELS_LAST)
    speed_up_convolutions(fast := copy.deepcopy(plain))
    inputs = torch.randn(3, 20, 11, 14).to(dtype, memory_format=CHANNELS_LAST)
    assert worst_error(results(fast, inputs), results(plain, inputs)) < (1e-12 if dtype == torch.float64 else 3e-2)


@pytest.mark.parametrize("name", ["mobilenetv2_035", "test_efficientnet"])
def test_a_gradient_of_a_gradient_is_right(name):
    def of_penalty(network, inputs):
        (slopes,) = torch.autograd.grad(network(inputs).square().sum(), inputs, create_graph=True)
        weights = dict(network.named_parameters())
        return dict(zip(weights, torch.autograd.grad(slopes.square().sum(), list(weights.values())), strict=True))

    plain, inputs = created(name), images().requires_grad_()
    assert worst_error(of_penalty(fused(plain), inputs), of_penalty(plain, inputs)) < 1e-7


def test_a_gradient_that_two_branches_share_is_not_overwritten():
    plain = timm.models._efficientnet_blocks.ConvBnAct(3, 3, 3, skip=True)
    plain = unsettled(nn.Sequential(nn.Conv2d(3, 3, 1), plain, nn.Conv2d(3, 2, 1)))
    assert worst_error(results(fused(plain), images()), results(plain, images())) < 1e-10


class ReadsBoth(nn.Module):
    def __init__(self, shortcut=True):
        super().__init__()
        self.conv, self.norm, self.shortcut = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), shortcut

    def forward(self, images):
        maps = self.conv(images)
        return self.norm(maps) + (maps if self.shortcut else 0)


class Noise(nn.Module):
    def forward(self, maps):
        return maps.flip(0) if self.training else maps


class ByStepsInTraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))

    def forward(self, images):
        return self.layers[1](self.layers[0](images).sin()) if self.training else self.layers(images)


@pytest.mark.parametrize(
    "layers",
    [
        lambda conv, norm: [conv, norm, timm.layers.DropPath(0.5), nn.SiLU()],
        lambda conv, norm: [conv, nn.Sequential(nn.Dropout(0.5)), Noise(), norm, nn.ReLU()],
        lambda conv, norm: [conv, norm, nn.ReLU6(), nn.ELU(inplace=True)],
        lambda *_: [ByStepsInTraining()],
    ],
)
def test_what_acts_only_in_training_or_in_place_keeps_its_turn(layers):
    plain = unsettled(nn.Sequential(*layers(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))))
    both = [(torch.manual_seed(0), results(network, images()))[1] for network in (fused(plain), plain)]
    assert worst_error(*both) < 1e-8


def test_only_a_sole_reader_that_a_library_calls_is_fused(monkeypatch):
    inputs = images(dtype=torch.float32)
    assert sole_readers(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), inputs) == {"0": "1"}
    assert sole_readers(nn.Sequential(nn.Conv2d(3, 3, 1), shared := nn.BatchNorm2d(3), shared), inputs) == {}
    assert sole_readers(ReadsBoth(shortcut=False), inputs) == {}
    monkeypatch.setattr("parfocal.models.analysis.wiring.is_unchanged", lambda _: True)
    assert sole_readers(ReadsBoth(shortcut=False), inputs)["conv"] == "norm"
    assert "conv" not in sole_readers(ReadsBoth(), inputs)


@pytest.mark.parametrize(
    "module",
    ["blocks.1.0.conv_pw", "blocks.1.0.bn1", "blocks.1.0.bn1.act", "blocks.0.0.se.gate", "layer1.0.drop_block"],
)
def test_a_hook_that_comes_later_gets_its_own_modules_output(module):
    plain = created("test_resnet" if module.startswith("layer") else "mobilenetv3_small_050")
    fast = fused(plain)
    for network in (plain, fast):
        network.get_submodule(module).register_forward_hook(lambda _, __, output: output.sin())
    assert worst_error(results(fast, images()), results(plain, images())) < 1e-8


@pytest.mark.parametrize(
    "settings",
    [{}, {"train.norm_batch": 4}, {"execution.recompute": True}, {"model.freeze": ["*.running_mean"]}],
    ids=["one group", "two groups", "recomputed", "frozen"],
)
def test_align_tries_the_fused_layers(settings, monkeypatch):
    settings = SMALL_MOBILENET | {"train.norm_batch": "auto"} | settings
    assert parfocal.align("synthetic", settings, updates=1).aligned
    if not settings.keys() & {"execution.recompute"} and settings["train.norm_batch"] == "auto":
        monkeypatch.setattr(
            "parfocal.kernels.convolution_gradients._summed", lambda gradient, *_: gradient.mean((0, 2, 3))
        )
        assert not parfocal.align("synthetic", settings, updates=1).aligned


@pytest.mark.parametrize("name", [*NETWORKS, "test_vit"])
def test_frozen_features_are_those_of_the_plain_network(name):
    plain = created(name, torch.float32) if name in NETWORKS else timm.create_model(name, img_size=48)
    fast = copy.deepcopy(plain.eval())
    speed_up(fast, (3, 48, 48), Execution(), CPU, is_constant=True)
    assert any("forward" in vars(module) for module in fast.modules())
    with torch.no_grad():
        for inputs in (
            images(3, 48, torch.float32),
            images(1, 48, torch.float32).contiguous(),
            images(9, 48, torch.float32),
        ):
            assert worst_error({"": fast(inputs)}, {"": plain(inputs)}) < 1e-5


def test_a_network_that_is_yet_to_be_trained_follows_its_weights_and_is_left_as_it_was():
    network, inputs = created("test_resnet", torch.float32).eval(), images(dtype=torch.float32)
    with torch.no_grad():
        with sped_up(network, (3, 40, 40), Execution(), CPU):
            network(inputs)
            network.bn1.bias += 1
            found = network(inputs)
        assert not any(vars(module).keys() & {"forward", "_conv_forward"} for module in network.modules())
        torch.testing.assert_close(found, network(inputs))


@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({}, "bf16"),
        ({"execution.precision": "fp32"}, "fp32"),
        ({"execution.fast_paths": False}, "bf16"),
        ({"model.name": "test_efficientnet", "model.args": {}, "execution.fast_paths": False}, "fp32"),
        ({"model.name": "test_efficientnet", "model.args": {}}, "bf16"),
        ({"train.batch_size": 4}, "fp32"),
        ({"model.name": "support.user_code:SharedDropout", "model.args": {}}, "fp32"),
    ],
)
def test_auto_is_bf16_on_a_cpu_that_gains_from_it(settings, precision, monkeypatch):
    monkeypatch.setattr("parfocal.layout.cpu_precision.has_bf16_instructions", lambda: True)
    monkeypatch.setattr("parfocal.layout.cpu_precision._FEWEST_MACS", 1 if "model.name" in settings else 1e6)
    bench = Bench(
        TINY_CNN | {"train.batch_size": 16, "train.norm_batch": "auto", "execution.precision": "auto"} | settings
    )
    assert bench.executor.mesh.layout.precision.name == precision
    placed = bench.executor.placed["raw"]
    with placed.evaluating():
        assert placed.infer((torch.zeros(1, 3, 16, 16),))[0].dtype == torch.float32
