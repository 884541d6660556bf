"""Depthwise networks at few bits: the settings that training chooses, and the calibration that it starts from."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import parfocal

from support import TINY_CNN
from support.quantization import NOTHING, calibrated, separable

FOUR_BITS = {"profile": "power-of-two", "weight_bits": 4}
JACINTOS = {"freeze_norms": "jacinto", "freeze_ranges": "jacinto"}
SMALL = TINY_CNN | {"model.args": {}, "data.synthetic": {"samples": 20, "classes": 5}, "data.val": 0, "train.steps": 2}


def network():
    torch.manual_seed(0)
    return separable()


@pytest.fixture
def trained():
    torch.save(network().state_dict(), "float.pt")
    return SMALL | {"model.name": network(), "model.pretrained": "float.pt", "classify.fit_head": False}


@pytest.mark.parametrize(
    ("keys", "chosen", "is_warned"),
    [
        ({}, ("depthwise", 0, 0), False),
        ({"export.opset": 11}, ("tensor", 0, 0), False),
        ({"quantization.granularity": "tensor"}, ("tensor", 0, 0), False),
        ({"quantization.granularity": "tensor", "quantization.training": JACINTOS}, ("tensor", 3, 5), True),
        ({"quantization.training.range_lr": 0.01}, ("depthwise", 0, 5), False),
        ({"model.pretrained": False}, ("depthwise", 3, 5), False),
        ({"quantization.weight_bits": 6}, ("auto", 3, 5), False),
        ({"quantization.profile": "portable"}, ("auto", 3, 5), False),
        ({"model.name": "cnn_mini", "model.pretrained": False}, ("auto", 3, 5), False),
    ],
)
def test_the_choice_is_written_to_the_recipe(trained, messages, keys, chosen, is_warned):
    found = parfocal.train("synthetic", trained | {"quantization": FOUR_BITS} | keys, dry_run=True).recipe
    times = [found["quantization"]["training"][key] for key in JACINTOS]
    assert (found["quantization"]["granularity"], *(int(str(time).split()[0]) for time in times)) == chosen
    assert any("can collapse" in message for message in messages) == is_warned


def test_a_run_of_an_earlier_release_resumes_with_one_scale_for_each_tensor(trained):
    settings = trained | {"quantization": FOUR_BITS | {"training": JACINTOS, "calibration": NOTHING}}
    parfocal.train("synthetic", settings | {"quantization.granularity": "tensor", "train.stop_at": 1}, output="run")
    recipe, record = yaml.safe_load(Path("run/recipe.yaml").read_text()), json.loads(Path("run/run.json").read_text())
    for tree in (recipe, record["requested"]):
        tree["quantization"]["granularity"] = "auto"
    record["requested"]["quantization"]["training"] |= dict.fromkeys(JACINTOS, "auto")
    Path("run/recipe.yaml").write_text(yaml.safe_dump(recipe))
    Path("run/run.json").write_text(json.dumps(record))
    assert parfocal.train("synthetic", settings, output="run", resume=True).steps == 2
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["quantization"]["granularity"] == "auto"


def test_equalisation_does_not_blow_up_a_dead_channel():
    floated = network()
    floated[1].weight.data[0], floated[1].bias.data[0] = 1e-5, -1
    forced = NOTHING | {"equalize": True}
    simulation = calibrated(floated, **FOUR_BITS, granularity="depthwise", calibration=forced)[0]
    first = next(iter(simulation.plan.layers.values()))
    sizes = simulation.fold_factor(first).abs() * floated[0].weight.abs().amax((1, 2, 3))
    assert sizes[1:].min() > sizes.max() / 8  # below that, 4 bits round a whole channel to zero


def test_steps_are_kept_while_the_output_is_too_noisy_to_judge_them(monkeypatch):
    for sqnr, is_kept in ((0.0, True), (20.0, False)):
        monkeypatch.setattr("parfocal.quantization.fidelity.Fidelity.sqnr", sqnr)
        steps = {step.name: step.kept for step in calibrated(network(), **FOUR_BITS)[2]}
        assert (steps["equalisation"], steps["error-aware rounding"], steps["minmax ranges"]) == (
            is_kept,
            is_kept,
            False,
        )
