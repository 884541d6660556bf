import pytest

import parfocal
from parfocal import BadInputError

from support import TINY_DINO, TINY_VIT, VIT_SHAPE

VIT_SMALL = {
    "model.name": "vit_small_patch16_224",
    "model.args.depth": 4,
    "train.batch_size": 256,
    "data.synthetic.classes": 1000,
}
VALUES = 22_050_664 - 8 * 1_774_464  # the published count, less eight blocks


def planned(devices=4, memory="80GB", **execution):
    keys = {f"execution.{key}": value for key, value in execution.items()}
    return parfocal.plan("synthetic", VIT_SMALL | keys, devices=devices, memory=memory, devices_per_host=2)


def test_what_rests_and_travels_follows_from_the_parameter_count():
    replicas, shards = planned().current, planned(shard=True).current
    assert (replicas.weights, replicas.gradients, replicas.optimizer_state) == (4 * VALUES, 4 * VALUES, 8 * VALUES)
    assert (shards.weights, shards.optimizer_state) == (VALUES, 2 * VALUES)
    assert replicas.traffic == 2 * 3 * VALUES  # a ring all-reduce sends 2 × 3/4 of the gradient's bytes


def test_the_proposal_grows_less_simple_as_the_memory_shrinks():
    roomy, tight, tighter, hopeless = (planned(memory=memory) for memory in ("80GB", "600MB", "160MB", "10MB"))
    assert (roomy.execution["micro_batch"], roomy.execution["shard"], roomy.execution["recompute"]) == (
        64,
        False,
        False,
    )
    assert (tight.execution["shard"], 1 <= tight.execution["micro_batch"] < 64) == (False, True)
    assert tighter.execution["shard"]
    assert [result.fits for result in (roomy, tight, tighter, hopeless)] == [True, True, True, False]
    assert tighter.proposed.peak_memory < 160e6


def test_a_proposal_can_be_run():
    settings = TINY_VIT | {"model.args": VIT_SHAPE}
    proposal = parfocal.plan("synthetic", settings, devices=1, memory=1_200_000).execution
    assert proposal["micro_batch"] < 8
    assert parfocal.align(
        "synthetic", settings | {f"execution.{key}": value for key, value in proposal.items()}
    ).aligned


def test_a_recipe_without_data_is_planned_and_a_size_needs_its_unit():
    assert (
        parfocal.plan("imagenet-resnet50", {"model.name": "resnet10t"}, devices=8, memory="16 GiB").memory == 16 * 2**30
    )
    with pytest.raises(BadInputError, match="such as 80GB"):
        planned(memory="80")


def test_the_activations_of_dinos_loss_are_counted():
    def activations(outputs):
        settings = TINY_DINO | {"dino.head.outputs": outputs, "dino.head.bottleneck": 1}
        return parfocal.plan("synthetic", settings, devices=1, memory="80GB").current.activations

    outputs_of_student_and_teacher = 8 * 6 * 4 * 100_000
    assert activations(200_000) - activations(100_000) > 2 * outputs_of_student_and_teacher
