from functools import partial

import pytest

import parfocal

from support import TINY_CNN, TINY_FACES, TINY_RESNET, TINY_VIT, VIT_SHAPE
from support.ranks import Align, align_in_fp64, on_ranks

FULL = {"train.batch_size": 24, "train.norm_batch": 4, "augment.mixup": 0.8, "ema": 0.99, "optimizer.clip": 1.0}
VIT, RESNET = TINY_VIT | FULL, TINY_RESNET | FULL
NETWORKS = {"vit": VIT, "resnet": RESNET}


def execution(**keys):
    return {f"execution.{key}": value for key, value in keys.items()}


def assert_aligned(processes, cases):
    results = on_ranks(processes, {name: Align(overrides) for name, overrides in cases.items()})
    assert {name: result.worst for name, result in results.items() if not result.aligned} == {}
    for name, result in results.items():
        assert (result.updates, result.not_exercised, result.rounding) == (2, [], {}), name
        assert result.worst_by_kind.keys() >= {"loss", "gradient", "update", "optimizer state", "ema"}
        assert result.precision != "fp32" or result.worst.error <= 1e-4
    return results


LAYOUTS = {
    1: {
        "micro-batches": execution(micro_batch=8),
        "recomputed": execution(micro_batch=12, recompute=True),
        "every second block recomputed": execution(recompute=2),
        "four stages in one process": execution(pipeline=4, recompute=True),
        "fp16": execution(precision="fp16", micro_batch=8),
        "bf16": execution(precision="bf16", micro_batch=8),
    },
    2: {
        "replicas": execution(micro_batch=4),
        "shards": execution(shard=True, micro_batch=4, recompute=True),
        "stages": execution(pipeline=2, micro_batch=4, recompute=True),
        "gpipe": execution(pipeline=2, micro_batch=8, pipeline_schedule="gpipe"),
        "four stages in two processes": execution(pipeline=4, micro_batch=24),
        "fp16 stages": execution(pipeline=2, micro_batch=8, precision="fp16"),
        "bf16 shards": execution(shard=True, precision="bf16"),
    },
    3: {"replicas": {}, "shards": execution(shard=True)},
    4: {
        "stages": execution(pipeline=4, micro_batch=4),
        "stages and shards": execution(pipeline=2, shard=True, micro_batch=4, recompute=True),
        "stages and replicas": execution(pipeline=2, micro_batch=4),
        "shards in pairs": execution(shard=2) | {"train.batch_size": 32},
    },
}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("processes", [1, 2, *(pytest.param(many, marks=pytest.mark.slow) for many in (3, 4))])
def test_every_layout_is_aligned(processes, network):
    results = assert_aligned(processes, {name: NETWORKS[network] | keys for name, keys in LAYOUTS[processes].items()})
    for result in results.values():
        assert (result.precision_cost is None) == (result.precision == "fp32")
        assert result.precision_cost is None or result.precision_cost.error > 1e-4


@pytest.mark.slow
def test_groups_that_span_ranks_cuts_inside_blocks_and_frozen_stages():
    # Smooth, as on some processors rounding would tip a ReLU or a maximum here, and fp64 would have to decide.
    smooth = RESNET["model.args"] | {"act_layer": "silu", "replace_stem_pool": True}
    spanning = RESNET | {"train.norm_batch": 24, "model.args": smooth}
    assert_aligned(
        2,
        {
            "BatchNorm over both ranks": spanning,
            "the same, sharded and recomputed": spanning | execution(shard=True, recompute=True),
            "mixup over both ranks": VIT | {"train.norm_batch": 8, "augment.mix_partner": "shuffled"},
            "a cut before an in-place ReLU": RESNET | execution(pipeline=["act1"]),
            "a cut that the residual crosses": VIT | execution(pipeline=["blocks.1.mlp"], recompute=["blocks"]),
            "a cut inside attention": VIT | execution(pipeline=["blocks.1.attn.proj"]),
            "a frozen first stage": RESNET
            | execution(pipeline=["layer2"])
            | {"model.freeze": ["conv1", "bn1", "layer1"]},
        },
    )


@pytest.mark.slow
def test_every_optimizer_and_clipping_scope_on_shards_and_stages():
    scopes = {"sgd": "tensor", "rmsprop": "group", "lamb": "global", "lars": "group"}
    cases = {
        f"{name}, {layout}": VIT | keys | {"optimizer.name": name, "optimizer.clip": {"norm": 1.0, "scope": scope}}
        for name, scope in scopes.items()
        for layout, keys in {"shards": execution(shard=True), "stages": execution(pipeline=2)}.items()
    }
    assert_aligned(2, cases)


@pytest.mark.parametrize(
    "layout", [{}, execution(shard=True), execution(pipeline=2)], ids=["replicas", "shards", "stages"]
)
@pytest.mark.slow
def test_every_way_to_store_half_precision(layout):
    options = {
        "weights": {"weights": True},
        "no masters": {"weights": True, "master_weights": False},
        "gradients": {"gradients": True},
        "all": {"weights": True, "gradients": True, "optimizer_state": True},
        "forced": {"never": ["head"], "always": ["blocks.1"]},
    }
    cases = {name: VIT | execution(half=half) for name, half in options.items()}
    cases["BatchNorm"] = RESNET | execution(half=options["all"])
    cases["bf16"] = cases["weights"] | execution(precision="bf16")
    assert_aligned(
        2, {name: layout | execution(precision="fp16", micro_batch=4) | case for name, case in cases.items()}
    )


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_planted_faults_are_caught(optimizer):
    plain = {"optimizer.name": optimizer, "optimizer.clip": None, "execution.micro_batch": 4}
    staged = VIT | plain | execution(pipeline=2)
    cases = {
        "no division by the micro-batch count": VIT | plain,
        "a 5 % scale error": VIT | plain | execution(precision="bf16"),
        "a lost micro-batch": VIT | plain,
        "a dropped stage": staged,
        "a missing unscale": VIT | plain | execution(precision="fp16", loss_scale=128),
        "clipping per stage": staged | {"optimizer.clip": 1000.0},
        "statistics moved twice": RESNET | plain,
        "a step that changes nothing": VIT | plain,
        "masks by place in the micro-batch": VIT | plain,
    }
    results = on_ranks(2, {fault: Align(overrides, fault, updates=1) for fault, overrides in cases.items()})
    assert [fault for fault, result in results.items() if result.aligned] == []
    assert results["a dropped stage"].first_departure == "the gradient of blocks.1.mlp.fc2.bias"
    assert results["masks by place in the micro-batch"].first_departure.startswith("the output of ")
    assert results["statistics moved twice"].first_departure == "the buffer of conv1.1.running_mean"


def test_it_does_not_pass_on_nothing():
    asleep = {"model.args.zero_init_last": True, "schedule.warmup_start": 0, "optimizer.lr": 0}
    result = parfocal.align("synthetic", TINY_RESNET | asleep, updates=1)
    assert (result.aligned, result.not_exercised) == (True, [])
    assert "layer1.0.bn2.weight" in result.perturbed
    idle = Align(TINY_RESNET | asleep, "a step that changes nothing", updates=1)
    assert on_ranks(1, {"idle": idle})["idle"].worst_by_kind["update"] > 0.5
    overflowing = parfocal.align("synthetic", TINY_CNN | execution(precision="fp16", loss_scale=1e30))
    assert (overflowing.aligned, overflowing.updates) == (False, 0)


def test_it_names_what_it_cannot_cover():
    own = TINY_CNN | {"model.args": {}, "execution.micro_batch": 4}
    spare = parfocal.align(
        "synthetic", own | {"model.name": "support.user_code:SharedDropout", "execution.recompute": "drop"}
    )
    assert (spare.aligned, spare.not_exercised) == (True, ["spare.weight", "spare.bias"])
    noisy = parfocal.align("synthetic", own | {"model.name": "support.user_code:NoisyWeights"})
    assert (noisy.aligned, noisy.unkeyed_draws) == (False, ["the network"])


def test_rounding_that_fp32_amplifies_is_settled_in_fp64():
    settings = TINY_CNN | {"model.name": "support.user_code:Chaotic", "model.args": {}, "execution.micro_batch": 1}
    result = parfocal.align("synthetic", settings)
    assert (result.aligned, result.precision) == (True, "fp64")
    assert result.rounding["fp32"] > 1e-4


def test_a_wider_precision_does_not_excuse_a_fault_that_it_lacks():
    cases = {
        name: Align(VIT | execution(precision=name), "a scale error at one precision") for name in ("fp32", "bf16")
    }
    assert [(one.aligned, one.precision) for one in on_ranks(1, cases).values()] == [(False, "fp32"), (False, "bf16")]


@pytest.mark.slow
def test_a_compiled_network_is_aligned():
    args = VIT_SHAPE | {"depth": 1, "drop_path_rate": 0.0, "proj_drop_rate": 0.1}
    assert_aligned(1, {"compiled": VIT | {"model.args": args} | execution(compile=True, micro_batch=12)})


def test_centres_in_bf16_can_be_compared_in_fp64(monkeypatch):
    monkeypatch.setattr("parfocal.alignment.job._may_be_rounding", lambda _: True)
    assert (
        parfocal.align("synthetic", TINY_FACES | {"execution.centers.precision": "bf16"}, updates=1).precision == "fp64"
    )


@pytest.mark.slow
def test_sharded_stages_can_be_compared_in_fp64():
    result = on_ranks(4, {"fp64": partial(align_in_fp64, VIT | execution(pipeline=2, shard=True))})["fp64"]
    assert (result.aligned, result.precision) == (True, "fp64")
