from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import parfocal
from parfocal import BadInputError, RunFailedError
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.exports import preprocessing_module
from parfocal.exports.preprocessing_module import PreprocessingModule
from parfocal.exports.with_preprocessing import preprocessing_model

from support import PROJECT, TINY_CNN


def noise(height, width):
    return np.random.RandomState(height).randint(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"resize": "squash", "channel_order": "bgr"},
        {"resize": "pad", "channel_order": "bgr"},
        {"channels": 1, "mean": (0.4,), "std": (0.25,)},
    ],
)
def test_the_pixels_are_pillows(interpolation, changes):
    usual = {"resize": "shortest", "channels": 3, "channel_order": "rgb", "mean": (0.3, 0.4, 0.5), "std": (0.25,) * 3}
    steps = Preprocessing(size=(24, 32), resize_to=(27, 36), interpolation=interpolation, **usual | changes)
    for size in (27, 36), (333, 101), (49, 1201), (7, 5), (1, 1), (25, 72):
        expected = steps.normalized(steps(Image.fromarray(noise(*size)))[0][None])
        levels = np.abs(PreprocessingModule(steps)(torch.from_numpy(noise(*size))).numpy() - expected) * 255 * 0.25
        assert levels.mean() < 0.3, size  # Pillow may take the passes in the other order
        assert levels.max() < 2.01, size


def test_a_padded_image_is_the_same_inside_a_file():
    keys = {"channels": 3, "channel_order": "rgb", "mean": (0.3, 0.4, 0.5), "std": (0.25,) * 3}
    steps = Preprocessing(size=(24, 24), resize="pad", resize_to=(24, 24), interpolation="bilinear", **keys)
    session = onnxruntime.InferenceSession(preprocessing_model(steps, 18).SerializeToString())
    for pixels in noise(25, 48), noise(90, 31):
        expected = steps.normalized(steps(Image.fromarray(pixels))[0][None])
        np.testing.assert_allclose(session.run(None, {"image": pixels})[0], expected, atol=2.01 / 255 / 0.25)


@pytest.mark.parametrize(("name", "flags"), [("export", ["--opset", 13]), ("quantize", [])])
def test_the_file_takes_raw_pixels_and_is_still_a_model(name, flags, run, photos, command):
    code, _, errors = command(name, run.run, "--with-preprocessing", "-o", "whole.onnx", *flags)
    assert code == 0, errors
    onnx.checker.check_model("whole.onnx", full_check=True)
    assert str(PROJECT).encode() not in Path("whole.onnx").read_bytes()
    session = onnxruntime.InferenceSession("whole.onnx")
    assert [(value.name, value.shape) for value in (*session.get_inputs(), *session.get_outputs())] == [
        ("image", ["height", "width", 3]),
        ("scores", [3]),
        ("embeddings", [8]),
    ]
    assert parfocal.eval("whole.onnx", photos).metrics["top1"] == run.metrics["top1"]
    model = parfocal.load("whole.onnx")
    for image in noise(40, 90), noise(300, 17), noise(16, 16):
        (expected,) = model.predict([image], top=3)
        scores = dict(zip(model.classes, session.run(["scores"], {"image": image})[0], strict=True))
        assert scores == pytest.approx(expected.top, abs=0.01)


def test_sigmoid_scores_of_a_grey_model(photos):
    settings = {"train.steps": 2, "data.channels": 1, "data.interpolation": "lanczos", "classify.loss": "sigmoid"}
    run = parfocal.train(photos, TINY_CNN | settings).run
    session = onnxruntime.InferenceSession(parfocal.export(run, with_preprocessing=True).path)
    (expected,) = parfocal.predict(run, noise(50, 31), top=3).predictions
    scores = session.run(["scores"], {"image": noise(50, 31)})[0]
    assert sorted(scores) == pytest.approx(sorted(expected.top.values()), abs=1e-3)


def test_a_wrong_resize_is_not_written(run, monkeypatch):
    monkeypatch.setattr(preprocessing_module, "_FILTERS", dict.fromkeys(preprocessing_module._FILTERS, torch.ones_like))
    with pytest.raises(RunFailedError, match="with the preprocessing inside"):
        parfocal.export(run.run, output="whole.onnx", with_preprocessing=True)
    assert not Path("whole.onnx").exists()


@pytest.mark.parametrize("output", ["model.pt2", "folder/"])
def test_other_formats_are_refused(output, run):
    with pytest.raises(BadInputError, match="single ONNX file"):
        parfocal.export(run.run, output=output, with_preprocessing=True)
