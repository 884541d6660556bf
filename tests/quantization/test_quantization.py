"""`quantize` as a user meets it."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import parfocal
from parfocal import BadInputError, RunFailedError
from parfocal.exports.int8 import accuracy_budget
from parfocal.inference.source import find_model
from parfocal.quantization import qdq
from parfocal.quantization.fidelity import Fidelity

from support import TINY_CNN, TINY_DINO, TINY_FACES, TINY_VIT, as_arguments, child_environment, write_people
from support.quantization import UNTRAINED, lifelike_run

QUICK = {"quantization.ranges": "minmax", "quantization.calibration": {"samples": 12, "rounding": False, "bias": False}}


def constants(path):
    """The integers, scale and zero point of each DequantizeLinear; no integers for an activation."""
    graph = onnx.load(path).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [[stored.get(name) for name in node.input] for node in graph.node if node.op_type == "DequantizeLinear"]


def weights_in(path):
    return [(values, scale, zero) for values, scale, zero in constants(path) if values is not None and values.ndim > 1]


def stock_session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def test_the_file_is_what_was_measured(run, command):
    shutil.copytree(run.run, "run")
    code, output, _ = command("quantize", "run", "--json")
    result = json.loads(output)
    assert (code, result["path"], result["float"]) == (0, "run/model.int8.onnx", run.metrics)
    assert result["quantized"] == parfocal.eval(result["path"], find_model("run").settings.data.val).metrics
    assert (result["agreement"], result["float_layers"], result["integer_operators"]["QLinearConv"]) == (1, [], 3)
    assert (
        "BatchNormalization" in result["float_operators"]
    )  # this network pools before its norms, so they cannot be folded
    assert result["sqnr"] > 25
    assert set(result["sensitivity"]) == {"blocks.0.conv", "blocks.1.conv", "blocks.2.conv", "head"}
    assert result["size"]["quantized"] == Path(result["path"]).stat().st_size
    assert json.loads(Path("run/model.int8.quantization.json").read_text())["agreement"] == 1
    onnx.checker.check_model(result["path"], full_check=True)
    assert {node.domain for node in onnx.load(result["path"]).graph.node} == {""}
    assert all(values.dtype == np.int8 and scale.size == len(values) for values, scale, _ in weights_in(result["path"]))
    assert [
        part.shape for part in stock_session(result["path"]).run(None, {"images": np.zeros((5, 3, 16, 16), "f")})
    ] == [(5, 3), (5, 8)]


@pytest.mark.parametrize(
    ("name", "args", "convolutions", "opset"),
    [
        ("resnet18", {"layers": [1, 1, 1, 1], "channels": [64, 16, 16, 16]}, 12, 11),
        ("mobilenetv2_035", {"depth_multiplier": 0.3}, 25, 18),
    ],
    ids=["resnet", "mobilenetv2"],
)
def test_power_of_two_is_exact_and_every_convolution_runs_on_integers(photos, name, args, convolutions, opset):
    """Each is shortened, and keeps every kind of block: with a shortcut, and without."""
    run = lifelike_run(photos, name, **{"model.args": args})
    result = parfocal.quantize(
        run, {"quantization": "power-of-two", "quantization.max_drop": 0.99} | QUICK, opset=opset
    )
    assert result.simulation["max_abs_error"] == 0
    assert 0 < result.sqnr < 60
    assert result.integer_operators["QLinearConv"] == convolutions
    assert set(result.float_operators) <= ({"MaxPool"} if opset < 12 else set())  # which took no integers then
    assert onnx.load(result.path).opset_import[0].version == opset
    for _, scale, zero in constants(result.path):
        assert scale.size == 1
        assert np.log2(scale) % 1 == 0
        assert zero in (0, 128)


@pytest.mark.parametrize(
    ("settings", "opset", "dtype", "most"),
    [
        ({"profile": "symmetric"}, 18, np.int8, 127),
        ({"profile": "fast"}, 13, np.int8, 63),
        ({"profile": "fast", "granularity": "depthwise"}, 23, np.int8, 63),
        ({"weight_bits": 3, "activation_bits": 5, "granularity": "tensor"}, 11, np.int8, 3),
        ({"weight_bits": 16, "activation_bits": 16}, None, np.int16, 32767),
        ({"profile": "power-of-two", "weight_bits": 4, "signed_storage": True}, 20, np.int8, 8),
        ({"signed_storage": True}, 18, np.int8, 127),
        ({"profile": "power-of-two", "signed_storage": True}, 18, np.int8, 128),
    ],
)
def test_bits_and_storage(run, settings, opset, dtype, most, command):
    if opset == 23 and onnxruntime.__version__.startswith("1.22."):
        pytest.skip("this ONNX Runtime ends at opset 22")
    flags = ["--opset", opset] if opset else []
    code, output, errors = command(
        "quantize", run.run, *as_arguments({"quantization": settings | {"max_drop": 0.99}}), "-o", "q.onnx", *flags
    )
    assert code == 0, errors
    assert (code, onnx.load("q.onnx").opset_import[0].version) == (0, opset or 21)
    assert all(word in output for word in ("Accuracy", "agreement", "Size"))
    assert "Top-5" not in output
    onnx.checker.check_model("q.onnx", full_check=True)
    for values, _, zero in weights_in("q.onnx"):
        assert (values.dtype, zero.any()) == (dtype, False)
        assert most // 2 <= np.abs(values.astype(int)).max() <= most
    images = np.random.RandomState(0).normal(0, 3, (200, 3, 16, 16)).astype("f")
    assert len(np.unique(stock_session("q.onnx").run(["embeddings"], {"images": images})[0])) <= 2 ** settings.get(
        "activation_bits", 8
    )


def test_a_layer_that_is_kept_in_float_really_runs_in_float(run):
    result = parfocal.quantize(run.run, {"quantization.keep_float": "blocks.1"}, output="q.onnx")
    assert (result.float_layers, result.integer_operators["QLinearConv"]) == (["blocks.1.conv"], 2)
    assert len(weights_in("q.onnx")) == 3


def test_a_middle_layer_between_two_roundings_stays_in_float_too(photos):
    run = lifelike_run(photos, "support.user_code:three_convolutions")
    result = parfocal.quantize(run, {"quantization.keep_float": "1"} | QUICK, trust_code=True)
    assert (result.float_layers, result.integer_operators["QLinearConv"]) == (["1"], 2)


@pytest.mark.slow
def test_a_budget_moves_the_most_sensitive_layers_to_float_or_fails(photos, command):
    run = parfocal.train(
        photos, TINY_DINO | {"model.name": "cnn_mini", "model.args": {"widths": [8] * 4}, "train.steps": 4}
    ).run
    shutil.copytree(photos / "val/red", "unlabelled")
    coarse = {"quantization.weight_bits": 2, "data.val": "unlabelled"} | QUICK
    loose = parfocal.quantize(run, coarse | {"quantization.max_drop": 0.99}, output="loose.onnx")
    assert (loose.float, loose.quantized, loose.samples) == ({}, {}, 5)
    budget = (1 - loose.agreement) * 0.7
    tight = parfocal.quantize(run, coarse | {"quantization.max_drop": budget}, output="tight.onnx")
    assert 1 - tight.agreement <= budget
    assert set(tight.float_layers) == set(list(tight.sensitivity)[: len(tight.float_layers)]) != set()
    assert len(weights_in("tight.onnx")) == 4 - len(tight.float_layers)
    code, _, errors = command("quantize", run, *as_arguments(coarse), "quantization.max_drop=0", "-o", "out/none.onnx")
    assert (code, "max_drop" in errors, list(Path("out").iterdir())) == (1, True, [])


def test_by_default_as_few_layers_stay_in_float_as_keep_the_noise_low_or_no_file_is_written(run, monkeypatch):
    coarse = QUICK | {"quantization.weight_bits": 2}
    result = parfocal.quantize(run.run, coarse, output="q.onnx")
    assert next(iter(result.sensitivity)) in result.float_layers
    fewer = {"quantization.keep_float": [name for name in result.sensitivity if name in result.float_layers][:-1]}
    noisy = parfocal.quantize(run.run, coarse | fewer | {"quantization.max_drop": 0.99}, output="q.onnx")
    assert result.sqnr > max(20, noisy.sqnr)
    for name, value, cause in [("tolerated_drop", lambda *_, **__: -1, "falls"), ("LEAST_SQNR", 199, "close enough")]:
        monkeypatch.setattr(accuracy_budget, name, value)
        with pytest.raises(RunFailedError, match=f"{cause}.*quantization-aware"):
            parfocal.quantize(run.run, QUICK, output="no.onnx")
    assert not Path("no.onnx").exists()


def test_the_default_budget_allows_for_the_luck_of_few_images():
    few, many = (Fidelity(None, count, agreeing=0.96 * count) for count in (100, 10_000))
    tolerated = [accuracy_budget.tolerated_drop(one, has_labels=True) for one in (few, many)]
    assert tolerated == pytest.approx([0.05, 0.014])


def test_a_recognition_model_keeps_its_metrics_threshold_and_held_out_identities():
    write_people(Path("people"), "abcdefgh")
    run = parfocal.train("people", TINY_FACES | {"train.steps": 20, "optimizer.lr": 0.01}).run
    result = parfocal.quantize(run, QUICK | {"quantization.calibration.samples": 24})
    assert result.float == parfocal.eval(run).metrics
    assert result.agreement > 0.99
    assert result.integer_operators["QLinearConv"] == 13
    assert find_model(result.path).metadata.recognition == find_model(run).metadata.recognition


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mobilenetv3_small_050", {"model.args": {"depth_multiplier": 0.4}}),
        ("test_efficientnet", {}),
        ("convnext_atto", {"model.args": {"depths": [1] * 4, "dims": [8] * 4, "ls_init_value": 0.5}}),
    ],
)
@pytest.mark.slow
def test_each_family_convolves_on_integers(photos, name, settings):
    """Untrained, they amplify any noise, so their fidelity says nothing. `quantize` itself checks the file."""
    result = parfocal.quantize(lifelike_run(photos, name, **settings), QUICK | {"quantization.max_drop": 0.99})
    assert result.float_layers == []
    assert not {"Conv", "FusedConv", "Gemm", "MatMul"} & set(result.float_operators)


def test_a_vit_multiplies_by_its_weights_on_integers(photos):
    run = parfocal.train(photos, TINY_VIT | {"model.args.depth": 1, "train.steps": 10}).run
    result = parfocal.quantize(run, {"quantization": "fast"})
    assert result.integer_operators["MatMulIntegerToFloat"] == 4
    assert "Softmax" in result.float_operators
    assert result.sqnr > 20


def test_a_file_that_departs_from_the_simulation_is_not_left_behind(run, monkeypatch):
    stored = qdq.Coding.stored
    monkeypatch.setattr(
        qdq.Coding, "stored", lambda self, levels: stored(self, levels.flip(-1) if levels.ndim > 1 else levels)
    )
    Path("out").mkdir()
    Path("out/q.onnx").write_text("older")
    with pytest.raises(RunFailedError, match="failed its verification"):
        parfocal.quantize(run.run, QUICK, output="out/q.onnx", overwrite=True)
    assert [(file.name, file.read_text()) for file in Path("out").iterdir()] == [("q.onnx", "older")]


def test_a_network_that_cannot_be_captured_names_the_module(photos):
    run = parfocal.train(photos, UNTRAINED | {"model.name": "support.user_code:branches_on_values"}).run
    with pytest.raises(BadInputError, match=r"in 1\.0 \(Branching\)"):
        parfocal.quantize(run, trust_code=True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--opset", "11"], "Use --opset 13, or quantization.granularity=tensor"),
        (["quantization.weight_bits=16", "--opset", "18"], "Use --opset 21"),
        (["quantization.weight_bits=9"], "choose 2 to 8 bits, or 16"),
        (["quantization=fast", "quantization.weight_bits=8"], "use profile=portable"),
        (["quantization=fats"], "Did you mean 'fast'"),
        (["quantization.keep_float=blocks.7"], "matches nothing"),
        (["quantization.keep_float=*"], "nothing to quantize"),
        (["data.val=missing"], "missing does not exist"),
        (["data.train=null"], "Add data.train=FOLDER"),
        (["-o", "q.pt2"], "ends in .onnx"),
    ],
)
def test_bad_input(run, command, arguments, said):
    code, _, errors = command("quantize", run.run, "-o", "q.onnx", *arguments)
    assert (code, list(Path().glob("*.onnx"))) == (2, [])
    assert said in errors


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_calibration_images():
    """1,000 of these images are 110 MB as floats, and their activations more."""
    settings = TINY_CNN | {"model.args": {"widths": [4, 4]}, "data.size": 96, "train.steps": 0, "data.val": 0}
    run = parfocal.train("synthetic", settings).run

    def peak(images):
        arguments = ["-m", "parfocal", "quantize", str(run), f"quantization.calibration.samples={images}"]
        _, status, usage = os.wait4(
            os.posix_spawn(sys.executable, [sys.executable, *arguments], child_environment()), 0
        )
        assert status == 0
        return usage.ru_maxrss

    assert peak(1000) < 1.1 * peak(100)
