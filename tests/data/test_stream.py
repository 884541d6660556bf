import multiprocessing
import random
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.data.batches import Balance, Order, TrainingBatches
from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.decode.unreadable import check_unreadable
from parfocal.data.loader import Loader
from parfocal.training.setup.assembly import assemble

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


class Shades:
    """Image `i` is of the shade `i`, and every seventh cannot be read."""

    def name(self, index):
        return str(index)

    def open(self, index):
        if index % 7 == 6:
            raise OSError("truncated")
        return Image.new("L", (1, 1), int(index))


def shades(counts):
    labels = np.random.RandomState(0).permutation(np.repeat(np.arange(len(counts)), counts))
    return Dataset("shades", Shades(), np.arange(len(labels)), labels, Numbers(len(counts)))


def with_noise(image):
    return [np.uint8([[[image.getpixel((0, 0)), random.randrange(256), np.random.randint(256)]]])]


@given(
    counts=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    order=st.builds(Order, st.just(0), st.integers(0, 2**40), st.integers(1, 3), st.booleans()),
    power=st.sampled_from([0, 0.5, 1]),
    cuts=st.sets(st.integers(1, 11)),
    workers=st.integers(1, 4),
    resumed_at=st.integers(0, 5),
)
def test_any_split_over_ranks_and_workers_yields_the_same_samples(counts, order, power, cuts, workers, resumed_at):
    images = shades(counts)

    def loaded(rows, steps):
        own = replace(order, samples=len(images), balance=Balance.of(images, power))
        batches = TrainingBatches(images, with_noise, own, 12, rows)
        return {
            (batch.step, row): (pixels.flatten().tolist(), int(label))
            for batch in map(batches.__getitem__, steps)
            for row, pixels, label in zip(rows, batch.images[0], batch.labels, strict=True)
        }

    parts = loaded(range(12), range(resumed_at))
    for start, stop in pairwise([0, *sorted(cuts), 12]):
        for worker in range(workers):
            parts |= loaded(range(start, stop), range(resumed_at + worker, 6, workers))
    assert parts == loaded(range(12), range(6))
    assert all(images.label(pixels[0]) == label for pixels, label in parts.values())


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.sampled_from([0.5, 1]), st.integers(0, 2**40))
def test_a_balanced_pass_gives_each_class_and_each_image_its_due(counts, power, seed):
    images = shades(counts)
    order = Order(len(images), seed, balance=Balance.of(images, power))
    drawn = np.array([order.index_at(len(images) + place) for place in range(len(images))])
    due = np.array(counts) ** (1 - power) / sum(count ** (1 - power) for count in counts) * len(images)
    assert (abs(np.bincount(images.labels[drawn], minlength=len(counts)) - due) < 1).all()
    assert (abs(np.bincount(drawn, minlength=len(images)) - (due / counts)[images.labels]) < 1).all()


def test_balancing_reaches_every_image_of_a_large_class_and_mixes_the_classes():
    images = shades([90, 10])
    order = Order(100, 0, balance=Balance.of(images, 1))
    drawn = [order.index_at(position) for position in range(2000)]
    assert len(set(drawn)) == 100
    assert 5 < images.labels[drawn[:30]].sum() < 25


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


@pytest.mark.parametrize(("size", "share", "allowed"), [(20, 0.05, 5), (1000, 0.05, 50), (100, 0.29, 29), (1000, 0, 0)])
def test_the_share_of_unreadable_images_leaves_room_for_a_few(size, share, allowed):
    check_unreadable(["x"] * allowed, size, share)
    with pytest.raises(parfocal.BadInputError, match=f"allows {allowed} of {size:,}"):
        check_unreadable(["x"] * (allowed + 1), size, share)


def test_too_many_unreadable_images_stop_training_and_evaluation(photos, run):
    shutil.copytree(photos, "d")
    for path in Path("d/train").glob("*/[12].jpg"):
        path.write_bytes(b"")
    message, lenient = r"6 images could not be read.*allows 5 of 36: .*blue/1\.jpg", {"data.max_unreadable": 0.2}
    with pytest.raises(parfocal.BadInputError, match=message):
        parfocal.train("d", TINY_CNN | {"train.epochs": 1}, output="stopped")
    with pytest.raises(parfocal.BadInputError, match=message):
        parfocal.eval(run.run, "d/train")
    assert len(parfocal.train("d", TINY_CNN | {"train.epochs": 1} | lenient).skipped) == 6
    assert parfocal.eval(run.run, "d/train", lenient).samples == 30


class Pinnable:
    def __init__(self, number=None):
        self.number = number

    def __getitem__(self, number):
        if number == 9:
            raise parfocal.BadInputError("nine")
        return Pinnable(number)

    def pin_memory(self):
        return "pinned", self.number


def test_pinned_batches_and_their_errors_come_in_order(monkeypatch):
    chosen, others = [], set(multiprocessing.active_children())
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    loader = Loader(2, pinned=True)
    for count in (1, 7):
        assert list(loader.load(Pinnable(), range(count))) == [("pinned", number) for number in range(count)]
    batches = loader.load(Pinnable(), range(8, 100))
    assert next(batches) == ("pinned", 8)
    with pytest.raises(parfocal.BadInputError, match="nine"):
        next(batches)
    assert (chosen, set(multiprocessing.active_children())) == ([3] * 3, others)


class Threads:
    def __getitem__(self, _):
        cv2.GaussianBlur(np.zeros((600, 600), np.uint8), (0, 0), 2)
        return cv2.getNumThreads(), torch.get_num_threads()


def test_opencvs_threads_are_off_in_workers_only():
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        assert Threads()[0][0] == 3
        assert list(Loader(2).load(Threads(), range(4))) == [(1, 1)] * 4
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(before)
