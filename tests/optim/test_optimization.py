import copy

import pytest
import timm
import torch
from timm.optim import Lamb, Lars, param_groups_layer_decay
from torch.nn import functional

from parfocal import BadInputError
from parfocal.config.sections.optimization import Optimizer
from parfocal.execution.state import network_tensors
from parfocal.optim.groups import parameter_scales

from support import TINY_CNN, VIT_SHAPE, Bench, worst_error

PLAIN = TINY_CNN | {
    "schedule": {"kind": "constant", "warmup": 0},
    "optimizer.no_decay": [],
    "optimizer.weight_decay": 0.1,
}
SETTINGS = {"lr": 0.01, "weight_decay": 0.1}


def plain_step(bench, network, optimizer, step, clip=lambda: None):
    batch = bench.batch(step)
    optimizer.zero_grad()
    functional.cross_entropy(network(batch.images[0] / 127.5 - 1), batch.labels, label_smoothing=0.1).backward()
    clip()
    optimizer.step()


def stock_copy(bench):
    network = timm.create_model("cnn_mini", widths=[8, 8, 8])
    network.load_state_dict(bench.weights())
    return network


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, momentum=0.9, **SETTINGS)),
        ("nesterov", lambda p: torch.optim.SGD(p, momentum=0.9, nesterov=True, **SETTINGS)),
        ("adam", lambda p: torch.optim.Adam(p, eps=1e-3, **SETTINGS)),
        ("adamw", lambda p: torch.optim.AdamW(p, eps=1e-3, **SETTINGS)),
        ("rmsprop", lambda p: torch.optim.RMSprop(p, momentum=0.9, eps=1e-3, **SETTINGS)),
        ("lamb", lambda p: Lamb(p, eps=1e-3, max_grad_norm=None, **SETTINGS)),
        ("lars", lambda p: Lars(p, momentum=0.9, eps=1e-3, **SETTINGS)),
    ],
)
def test_three_updates_match_a_plain_loop(name, make):
    bench = Bench(PLAIN | {"optimizer.name": name, "optimizer.lr": 0.01, "optimizer.eps": 1e-3})
    network = stock_copy(bench)
    optimizer = make(network.parameters())
    for step in range(3):
        bench.executor.step(bench.batch(step))
        plain_step(bench, network, optimizer, step)
    assert worst_error(bench.weights(), network.state_dict()) < 1e-4


@pytest.mark.parametrize("scope", ["global", "group", "tensor"])
def test_clipping_matches_pytorch(scope):
    settings = {"optimizer.name": "sgd", "optimizer.lr": 1, "optimizer.weight_decay": 0, "optimizer.no_decay": "auto"}
    bench = Bench(PLAIN | settings | {"optimizer.clip": {"norm": 0.05, "scope": scope}})
    network = stock_copy(bench)
    before, weights = copy.deepcopy(network.state_dict()), list(network.parameters())
    groups = {
        "global": [weights],
        "group": [[w for w in weights if w.ndim > 1], [w for w in weights if w.ndim == 1]],
        "tensor": [[w] for w in weights],
    }[scope]
    clip = lambda: [torch.nn.utils.clip_grad_norm_(group, 0.05) for group in groups]  # noqa: E731
    plain_step(bench, network, torch.optim.SGD(weights, lr=1), 0, clip)
    assert worst_error(bench.change(), {name: t - before[name] for name, t in network.state_dict().items()}) < 1e-4


@pytest.mark.parametrize("warmup", [False, True])
def test_the_average_follows_its_formula(warmup):
    bench = Bench(PLAIN | {"ema": {"decay": 0.8, "warmup": warmup}, "optimizer.lr": 0.05})
    average = bench.weights()
    for step in range(4):
        bench.executor.step(bench.batch(step))
        decay = min(0.8, (1 + step) / (10 + step)) if warmup else 0.8
        average = {
            n: decay * average[n] + (1 - decay) * t if t.is_floating_point() else t for n, t in bench.weights().items()
        }
    assert worst_error(network_tensors(bench.executor, "ema"), average) < 1e-6


def test_weight_decay_follows_its_own_schedule():
    bench = Bench(PLAIN | {"train.steps": 10, "weight_decay_schedule": {"kind": "linear", "final": 3}})
    assert [bench.assembly.optimization.weight_decay(step) for step in (0, 5)] == pytest.approx([0.1, 0.2])


def test_a_layer_decay_that_no_task_chooses_is_none():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    assert {one.lr for one in parameter_scales(network, Optimizer(layer_decay="auto")).values()} == {1}


def test_layer_decay_matches_timm():
    network = timm.create_model("vit_tiny_patch16_224", **VIT_SHAPE)
    groups = param_groups_layer_decay(network, 1.0, network.no_weight_decay(), layer_decay=0.5)
    expected = {id(p): (group["lr_scale"], group["weight_decay"]) for group in groups for p in group["params"]}
    scales = parameter_scales(network, Optimizer(layer_decay=0.5))
    assert {id(weight): tuple(scales[name]) for name, weight in network.named_parameters()} == expected


def test_the_first_rule_that_sets_a_multiplier_wins():
    rules = [
        {"match": "head.bias", "decay_scale": 2},
        {"match": "head", "lr_scale": 10},
        {"match": "*", "lr_scale": 0.5},
    ]
    scales = parameter_scales(timm.create_model("cnn_mini"), Optimizer(rules=rules))
    assert [scales[name] for name in ("head.bias", "head.weight", "blocks.0.norm.weight")] == [
        (10, 2),
        (10, 1),
        (0.5, 0),
    ]


def test_multipliers_reach_the_update():
    settings = PLAIN | {"optimizer.name": "sgd"}
    plain, scaled = (
        Bench(settings).change(),
        Bench(settings | {"optimizer.rules": {"match": "head", "lr_scale": 3}}).change(),
    )
    torch.testing.assert_close(scaled["head.weight"], 3 * plain["head.weight"], atol=1e-6, rtol=1e-4)
    assert torch.equal(scaled["blocks.0.conv.weight"], plain["blocks.0.conv.weight"])


def test_frozen_layers_keep_weights_and_statistics():
    change = Bench(PLAIN | {"model.freeze": ["blocks.0"]}).change()
    assert {name for name, delta in change.items() if not delta.any()} == {
        n for n in change if n.startswith("blocks.0.")
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.freeze": ["blokcs"]}, "model.freeze: the pattern 'blokcs' matches nothing. Did you mean 'blocks'"),
        ({"optimizer.no_decay": ["bias"]}, r"Did you mean '\*.bias'"),
        ({"optimizer.rules": [{"match": "fc", "lr_scale": 2}]}, "optimizer.rules.0.match"),
        ({"model.freeze": ["*"]}, "nothing to train"),
    ],
)
def test_patterns_that_make_no_sense_are_refused(overrides, message):
    with pytest.raises(BadInputError, match=message):
        Bench(TINY_CNN | overrides)
