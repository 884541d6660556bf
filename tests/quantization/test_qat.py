"""Training with fake quantization."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError
from parfocal.models.layers.running_means import RunningMean

from support import TINY_CNN, TINY_DINO, TINY_FACES, TINY_RESNET, TINY_VIT, Bench, assert_identical, last_state
from support.ranks import Align, on_ranks, train_in_parts

AWARE = {"quantization.profile": "portable", "quantization.calibration.samples": 16, "data.synthetic.samples": 64}
RESNET = TINY_RESNET | AWARE | {"train.norm_batch": 4, "data.size": 32}
LEARNED = {"quantization.training.range_lr": 0.01}


def moved(change, part):
    return any(tensor.any() for name, tensor in change.items() if part in name)


def test_from_a_float_run_to_a_file_that_scores_alike(run, photos, messages):
    settings = {"model.pretrained": run.run, "quantization": "power-of-two", "quantization.weight_bits": 4}
    settings |= {"train.batch_size": 8, "ema": 0.5, "log.tensorboard": False}
    calibrated = parfocal.train(photos, settings | {"train.steps": 0}, output="calibrated")
    assert calibrated.metrics["top1"] == run.metrics["top1"]
    messages.clear()
    trained = parfocal.train(photos, settings | {"model.pretrained": "calibrated", "train.steps": 6}, output="aware")
    assert any("its ranges are kept" in message for message in messages)
    export = parfocal.export(trained.run)
    assert export.max_abs_error == 0
    simulated, measured = parfocal.eval(trained.run), parfocal.eval(export.path, photos)
    assert simulated.metrics == measured.metrics == trained.metrics
    assert simulated.loss == measured.loss != parfocal.eval(run.run).loss
    judged = parfocal.quantize(trained.run, {"quantization.max_drop": 0.9})
    assert (judged.quantized, judged.calibration, judged.integer_operators["QLinearConv"]) == (trained.metrics, [], 3)
    with pytest.raises(BadInputError, match="only max_drop"):
        parfocal.quantize(trained.run, {"quantization": "fast"})
    with pytest.raises(BadInputError, match="quantized model cannot be"):
        parfocal.export(trained.run, output="model.pt2")
    floated = parfocal.train(photos, {"model.pretrained": "aware", "train.steps": 0}, output="floated")
    assert load_file(floated.run / "model.safetensors").keys() == load_file(run.run / "model.safetensors").keys()


def test_a_deep_network_can_be_copied_for_its_average():
    settings = {"model.name": "mobilenetv3_large_100", "model.args": {}, "data.size": 32, "ema": 0.9}
    assert moved(Bench(TINY_CNN | AWARE | settings).change(), "conv_stem")


def test_it_learns_from_scratch(photos):
    settings = TINY_CNN | AWARE | {"train.epochs": 8, "optimizer.lr": 0.02, "quantization.weight_bits": 3}
    assert parfocal.train(photos, settings).metrics["top1"] > 0.9


@pytest.mark.parametrize("ranges", [{}, LEARNED])
def test_norms_and_then_ranges_freeze_on_jacintos_schedule(ranges):
    bench = Bench(TINY_CNN | AWARE | ranges | {"train.epochs": 12, "data.val": 0})
    for epoch, expected in {0: (1, 1), 4: (1, 1), 5: (0, 1), 6: (0, 1), 7: (0, 0)}.items():
        change = bench.change(epoch * 8)
        assert (moved(change, "running_"), moved(change, ".gain" if ranges else ".peak")) == expected
        assert bench.executor.read().means["loss"] < 3
        assert moved(change, "conv.weight")
        assert moved(change, "norm.weight")
        assert not moved(change, ".peak" if ranges else ".gain")


def test_a_range_moves_once_toward_the_mean_of_the_samples_peaks():
    bench = Bench(TINY_CNN | AWARE | {"execution.micro_batch": 2, "train.norm_batch": 2})
    peak, batch = bench.network.quantization.activation("blocks.0.conv:input").peak, bench.batch(30)
    before, (images,) = peak.value.clone(), bench.assembly.task.inputs(batch, range(8))
    bench.executor.step(batch)
    wanted = torch.stack([-images.amin((1, 2, 3)), images.amax((1, 2, 3))]).clamp_min(0).mean(1, keepdim=True)
    torch.testing.assert_close(peak.value, 0.95 * before + 0.05 * wanted)
    assert not any(mean.is_collecting for mean in bench.network.modules() if isinstance(mean, RunningMean))


def test_learned_ranges_have_their_own_rate():
    change = Bench(TINY_CNN | AWARE | LEARNED | {"schedule": {"kind": "constant", "warmup": 0}}).change()
    assert float(change["quantization.activations.blocks-2-act:relu.gain"].abs()) == pytest.approx(0.01, rel=0.01)
    assert float(change["head.bias"].abs().max()) == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize("only", ["drop_rate", "drop_path_rate"])
def test_dropout_and_stochastic_depth_still_act(only):
    def change(rate):
        return Bench(
            TINY_VIT | AWARE | {"model.args": {"embed_dim": 24, "depth": 2, "patch_size": 8, only: rate}}
        ).change()

    assert not torch.equal(change(0.5)["head.weight"], change(0.0)["head.weight"])


@pytest.mark.slow
def test_layouts_align_and_resume_exactly(tmp_path):
    frozen = {"quantization.training.freeze_norms": 1, "quantization.profile": "power-of-two"}
    alone = {
        "micro-batches": Align(RESNET | frozen | {"execution.micro_batch": 4, "execution.recompute": True, "ema": 0.9}),
        "faces": Align(TINY_FACES | AWARE | {"execution.micro_batch": 4, "train.norm_batch": 4}),
        "fault": Align(TINY_CNN | AWARE | {"execution.micro_batch": 4, "train.norm_batch": 4}, "ranges moved twice"),
    }
    together = {
        "replicas": Align(RESNET | {"train.norm_batch": 8}),
        "shards": Align(TINY_VIT | AWARE | LEARNED | {"model.args.depth": 2, "execution.shard": True}),
    }
    settings = RESNET | {"train.steps": 6, "quantization.training": {"freeze_norms": 3, "freeze_ranges": 5}}
    for layout, keys in {"replicas": {}, "shards": {"execution.shard": True}}.items():
        for stops in ((None,), (2, 4, None)):
            together[layout, len(stops)] = partial(
                train_in_parts, settings | keys, tmp_path / layout / str(len(stops)), stops
            )
    results = on_ranks(1, alone) | on_ranks(2, together)
    verdicts = {name: result.aligned for name, result in results.items() if result is not None}
    assert verdicts == {"micro-batches": True, "faces": True, "fault": False, "replicas": True, "shards": True}
    assert ".peak" in results["fault"].worst.name
    for layout in ("replicas", "shards"):
        assert_identical(last_state(tmp_path / layout / "1"), last_state(tmp_path / layout / "3"))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (RESNET | {"execution.pipeline": 2}, "execution.shard=true"),
        (RESNET | {"execution.compile": True}, "execution.compile=false"),
        (TINY_DINO | AWARE, "parfocal quantize"),
    ],
)
def test_what_cannot_be_done_is_refused(settings, said):
    with pytest.raises(BadInputError, match=said):
        parfocal.train("synthetic", settings, dry_run=True)
