import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parfocal
from parfocal.data.loading import Loader
from parfocal.data.stream import Order
from parfocal.engine.assembly import assemble
from parfocal.recipe.loading import load_recipe

from support import TINY_CNN

RICH = TINY_CNN | {
    "augment.crop": "resized",
    "augment.policy": "randaugment",
    "augment.erase": 0.5,
    "augment.color_jitter": 0.3,
}


@given(st.integers(1, 60), st.integers(0, 2**40), st.integers(1, 3))
def test_each_pass_holds_each_sample_once_per_repeat(samples, seed, repeats):
    order = Order(samples, seed, repeats)
    stream = np.array([order.index_at(position) for position in range(3 * samples * repeats)]).reshape(
        3, samples, repeats
    )
    assert (stream == stream[..., :1]).all()
    assert (np.sort(stream[..., 0]) == np.arange(samples)).all()
    assert samples < 12 or not np.array_equal(stream[0], stream[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_is_the_same_whoever_loads_it(photos, workers):
    assembly = assemble(load_recipe(photos, RICH))
    whole = list(assembly.load(Loader(0), range(8), range(7)))
    for rows in (range(3), range(3, 8)):
        for batch in assembly.load(Loader(workers), rows, range(4, 7)):
            assert torch.equal(batch.images[0], whole[batch.step].images[0][rows.start : rows.stop])
            assert torch.equal(batch.labels, whole[batch.step].labels[rows.start : rows.stop])


def test_batches_are_uint8_channels_last_and_leave_the_global_generators_alone(photos):
    assembly = assemble(load_recipe(photos, RICH | {"augment.repeats": 2}))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    (batch,) = assembly.load(Loader(0), range(8), range(1))
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert batch.images[0].dtype == torch.uint8
    assert batch.images[0].is_contiguous(memory_format=torch.channels_last)
    assert batch.indices[0] == batch.indices[1]
    assert not torch.equal(batch.images[0][0], batch.images[0][1])


def test_unreadable_images_are_listed_replaced_in_training_and_left_out_of_evaluation(photos, tmp_path):
    shutil.copytree(photos, "d")
    broken = [tmp_path / "d/train/red/3.jpg", tmp_path / "d/val/blue/0.jpg"]
    broken[0].write_bytes(broken[0].read_bytes()[:700])
    broken[1].write_bytes(b"")
    result = parfocal.train("d", TINY_CNN | {"train.epochs": 1, "data.workers": 1})
    assert result.skipped == list(map(str, broken))
    evaluation = parfocal.eval(result.run)
    assert (evaluation.samples, evaluation.skipped) == (14, [str(broken[1])])


def test_a_dead_worker_ends_the_run(photos):
    with pytest.raises(parfocal.RunFailedError, match="loader worker"):
        parfocal.train(photos, TINY_CNN | {"data.workers": 1, "augment.custom": "support.user_code:crash_worker"})
