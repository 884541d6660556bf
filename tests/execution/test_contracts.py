"""Passes with named tensors, and a loss with its own count."""

import copy
from pathlib import Path

import pytest
import torch
from execution.user_code import masks
from torch.nn import functional

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.training.job import TrainingJob
from parfocal.training.runs.folder import RunFolder

from support import TINY_CNN, TINY_FACES, Bench, assert_identical, last_state, logged, worst_error
from support.ranks import Align, on_ranks

PLAIN_SGD = {
    "optimizer": {"name": "sgd", "lr": 1, "momentum": 0, "weight_decay": 0},
    "schedule": {"kind": "constant", "warmup": 0},
}
MASKED = TINY_CNN | {"custom_task": "execution.user_code:MaskedImages"}
HOARDER = {"optimizer": {"name": "execution.user_code:Hoarder", "lr": 0.1, "weight_decay": 0.1}}


def assert_changed_by(bench, network, step, limit=1e-4):
    expected = {name: -weight.grad for name, weight in network.named_parameters() if weight.grad is not None}
    change = bench.change(step)
    assert worst_error({name: change[name] for name in expected}, expected) < limit


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"execution.micro_batch": 3, "execution.fast_paths": False}, 1e-4),
        ({"execution.micro_batch": 2, "execution.pipeline": ["second"], "optimizer.clip": 0.5}, 1e-4),
        ({"execution.micro_batch": 4, "execution.precision": "fp16", "execution.loss_scale": 128}, 1e-2),
    ],
)
def test_a_masked_image_step_is_that_of_a_plain_loop(settings, limit):
    bench = Bench(MASKED | PLAIN_SGD | settings)
    network = type(bench.network)(bench.network.head.out_features)
    network.load_state_dict(bench.weights())
    batch, mask = bench.batch(0), masks(0, range(8))
    images = batch.images[0] / 127.5 - 1
    student, taught = network(images, mask, mask.float()), network(images)["patches"].detach()
    loss = ((student["patches"] - taught).square().sum(2) + student["cls"].logsumexp(1, keepdim=True))[mask].mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(network.parameters(), settings.get("optimizer.clip", torch.inf))
    assert norm > 0.5
    assert network.mask_token.grad.any()
    assert_changed_by(bench, network, 0, limit)
    means = bench.executor.read().means
    assert (means["loss"], means["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=limit)
    assert means["top5"] == (student["cls"].topk(5).indices == batch.labels[:, None]).sum() / 8

    assert not any(change.any() for change in bench.change(1).values())  # nothing is masked
    reading = bench.executor.read()
    assert (reading.means["loss"], reading.means["grad_norm"], reading.skipped) == (0, 0, 0)


def test_a_micro_batch_may_have_a_constant_for_its_loss():
    own = {"model.name": "support.user_code:small_network", "model.args": {}, "execution.micro_batch": 4}
    bench = Bench(TINY_CNN | PLAIN_SGD | own | {"custom_task": "execution.user_code:SkipsFirstRows"})
    network, batch = copy.deepcopy(bench.network), bench.batch(0)
    (images,) = bench.assembly.task.inputs(batch, range(4, 8))
    functional.cross_entropy(network(images), batch.labels[4:], label_smoothing=0.1).backward()
    assert_changed_by(bench, network, 0)


@pytest.mark.parametrize("clip", [None, 1e6])
def test_class_centres_are_divided_by_the_count_too(clip):
    def step(**keys):
        bench = Bench(TINY_FACES | PLAIN_SGD | {"optimizer.clip": clip} | keys)
        centres = bench.executor.centers.table.tensors["weight"]
        before, changes = centres.clone(), bench.change()
        trained = {name: changes[name] for name in bench.executor.optimizer_step.weights}
        return trained | {"centres": centres - before}, bench.executor.read().means["grad_norm"]

    (plain, plain_norm), (counted, norm) = step(), step(custom_task="execution.user_code:CountsThrice")
    assert worst_error({name: 3 * change for name, change in counted.items()}, plain) < 1e-3
    assert 3 * norm == pytest.approx(plain_norm, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"custom_task": "execution.user_code:CountsSometimes"}, "a count for some samples and none for others"),
        ({"model.name": "execution.user_code:Auxiliary"}, "named tensors out, aux.*auxiliary outputs"),
    ],
)
def test_a_loss_that_breaks_the_contract_is_explained(settings, message):
    own = {"model.name": "support.user_code:small_network", "model.args": {}, "execution.micro_batch": 4}
    with pytest.raises(BadInputError, match=message):
        Bench(TINY_CNN | own | settings).change()


def test_a_plan_counts_a_users_task_and_optimizer():
    planned = parfocal.plan("synthetic", MASKED | HOARDER, devices=1, memory="1GB").current
    assert planned.optimizer_state == 4 * planned.gradients  # two past gradients, and a mean in fp64
    assert planned.activations > 8 * 4 * 3 * 16 * 16


def test_they_and_a_users_optimizer_align_and_resume_on_every_layout(photos):
    def training(name, keys):
        recipe = load_recipe(photos, settings | keys)
        return TrainingJob(recipe, RunFolder(Path(name).absolute()), resume=True, trust_code=True)

    settings = MASKED | HOARDER | {"execution.micro_batch": 2, "train.steps": 4, "evaluate.every": 0, "data.workers": 0}
    layouts = {"replicas": {}, "shards": {"execution.shard": True}, "stages": {"execution.pipeline": ["second"]}}
    jobs = {name: Align(settings | keys | {"optimizer.clip": 1.0}, updates=3) for name, keys in layouts.items()}
    # Each part is read by another layout than the one that wrote it.
    for stop, keys in zip((1, 2, 3), layouts.values(), strict=True):
        jobs[f"to step {stop}"] = training("moved", keys | {"train.stop_at": stop})
    jobs["to the end"] = training("moved", layouts["shards"])
    jobs["whole"] = training("whole", {})
    results = on_ranks(2, jobs)
    for name in layouts:
        result = results[name]
        assert (result.aligned, result.updates, result.rounding) == (True, 3, {}), (name, result.worst)
        assert result.not_exercised == ["spare.weight", "spare.bias"]
    moved, whole = last_state("moved"), last_state("whole")
    exact = [name for name in whole if not whole[name].is_floating_point()]
    assert_identical(*({name: state.pop(name) for name in exact} for state in (moved, whole)))
    assert worst_error(moved, whole) < 1e-4
    assert logged("moved", "eval")[-1]["val_loss"] == pytest.approx(logged("whole", "eval")[-1]["val_loss"])
    assert logged("moved", "eval")[-2]["samples"] == 15
