"""Learning from a teacher."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributions import Bernoulli, Categorical, kl_divergence

import parfocal
from parfocal import BadInputError
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.tasks.classify.distillation.task import TeacherNetwork, divergence

from support import TINY_CNN, TINY_VIT, Bench, assert_identical, last_state, logged, write_photos
from support.ranks import Align, on_ranks

STUDENT = TINY_CNN | {"train.epochs": 8, "optimizer.lr": 0.02, "data.size": 24, "data.mean": 0.2}


@pytest.mark.parametrize("is_binary", [False, True])
def test_the_divergence_is_that_of_torch_distributions(is_binary):
    own, taught = torch.randn(2, 5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 4
    kind = Bernoulli if is_binary else Categorical
    expected = kl_divergence(kind(logits=taught / 3), kind(logits=own / 3)).view(5, -1).sum(1) * 9
    torch.testing.assert_close(divergence(own, taught, 3.0, is_binary=is_binary), expected)


@pytest.mark.parametrize("student", ["rgb", "bgr", "grey"])
@pytest.mark.parametrize("teacher", ["rgb", "bgr", "grey"])
def test_the_teacher_gets_the_input_that_it_was_trained_on(student, teacher):
    def steps(kind, spread):
        channels = 1 if kind == "grey" else 3
        shape = {"size": (4, 4), "resize_to": (4, 4), "resize": "squash", "interpolation": "bilinear"}
        numbers = {"mean": (0.1 * spread, 0.3, 0.6)[:channels], "std": (0.5, 0.25 * spread, 1.0)[:channels]}
        return Preprocessing(channels=channels, channel_order=kind.replace("grey", "rgb"), **shape, **numbers)

    def prepared(preprocessing):
        return Normalizer(preprocessing)(torch.tensor(preprocessing(picture)[0].copy()).permute(2, 0, 1)[None])

    class Passing(torch.nn.Module):
        def forward(self, images):
            return (images,)

    picture = Image.fromarray(np.random.RandomState(0).randint(256, size=(4, 4, 3), dtype=np.uint8))
    picture = picture.convert("L") if student == "grey" else picture
    students, own = steps(student, 1), steps(teacher, 2)
    torch.testing.assert_close(
        TeacherNetwork(Passing(), own, students, None)(prepared(students)), prepared(own), atol=5e-3, rtol=0
    )


def test_with_all_the_weight_the_student_follows_the_teacher_and_not_the_labels(run, photos):
    for own, taken_from in (("green", "red"), ("red", "green")):  # a subset of its classes, wrongly labelled
        shutil.copytree(photos / "train" / taken_from, f"swapped/{own}")
    settings = STUDENT | {"data.val": 0, "train.epochs": 15, "classify.distill": {"teacher": run.run, "weight": 1}}
    taught = parfocal.train("swapped", settings)
    assert {one.label for one in parfocal.predict(taught.run, photos / "val/red").predictions} == {"red"}
    first, *_, last = logged(taught.run, "train")
    assert last["loss"] == pytest.approx(last["divergence"])
    assert last["divergence"] < first["divergence"] / 3


def test_a_teacher_of_other_classes_gets_a_fitted_head_that_a_resume_keeps(run, photos, messages):
    for split in ("train", "val"):
        for old, new in (("red", "apple"), ("green", "lime"), ("blue", "plum")):
            shutil.copytree(photos / split / old, f"fruit/{split}/{new}")
    settings = STUDENT | {"classify.distill": run.run, "classify.distill.weight": 1}
    assert parfocal.train("fruit", settings, output="whole").metrics["top1"] > 0.9
    assert any("a head fitted to these classes" in message for message in messages)
    for stop in (11, None):
        parfocal.train("fruit", settings | {"train.stop_at": stop}, output="parts", resume=True)
    assert_identical(last_state("parts"), last_state("whole"))


def test_it_aligns_over_stages_and_shards(run):
    settings = TINY_VIT | {"classify.distill": str(run.run), "augment.mixup": 0.8, "train.norm_batch": 4}
    layouts = {"stages": {"execution.pipeline": 2, "execution.micro_batch": 2}, "shards": {"execution.shard": True}}
    results = on_ranks(2, {name: Align(settings | layout) for name, layout in layouts.items()})
    assert {name: result.aligned for name, result in results.items()} == {"stages": True, "shards": True}


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float32)])
def test_the_teacher_follows_a_precision_that_cannot_overflow(run, precision, dtype, monkeypatch):
    monkeypatch.setattr("parfocal.kernels.cpu_half.is_slow", lambda *_: False)
    bench = Bench(TINY_CNN | {"classify.distill": str(run.run), "execution.precision": precision})
    (teacher,), seen = bench.assembly.task.fixed_networks, []
    teacher.network.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0].dtype))
    bench.change()
    teacher(torch.zeros(1, 3, 16, 16))
    assert seen == [dtype, torch.float32]
    assert bench.executor.read().means["divergence"] > 0


def test_it_trains_with_quantization(run, photos):
    aware = {"quantization": "portable", "quantization.calibration.samples": 8, "train.steps": 2}
    result = parfocal.train(photos, TINY_CNN | aware | {"classify.distill": run.run})
    assert logged(result.run, "train")[0]["divergence"] > 0


def test_bad_teachers_are_named(photos):
    with pytest.raises(BadInputError, match=r"classify\.distill\.teacher: .*nowhere does not exist"):
        parfocal.train(photos, TINY_CNN | {"classify.distill": "nowhere"})
    with pytest.raises(BadInputError, match="without a `teacher`"):
        parfocal.train(photos, TINY_CNN | {"classify.distill.weight": 0.9})
    own = TINY_CNN | {"model.name": "support.user_code:small_network", "model.args": {}, "train.steps": 1}
    parfocal.train(write_photos(Path("few"), 2), own, output="coded")
    with pytest.raises(BadInputError, match="--trust-code"):
        parfocal.train(photos, TINY_CNN | {"classify.distill": "coded"})
    assert not Path("runs").exists()
