"""Runs that earlier releases wrote. If one of these fails, mend the code: never write the runs anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import parfocal

from support import PROJECT, logged
from support.faults import board_points
from support.stored_runs import EXPECTED, outputs_of, resumed, write_probes

STORED = PROJECT / "tests/stored_runs"
# As shares of a tensor's largest value. With the instructions that wrote them, all is equal to the bit. With SSE for
# AVX, outputs differ by 2e-7, weights by less than 3e-6, and an optimizer's moments by up to 2e-5.
ROUNDING = 1e-5
ROUNDING_OF_MOMENTS = 2e-4


@pytest.fixture(params=[f"{run.parent.name}/{run.name}" for run in sorted(STORED.glob("[0-9]*/*/"))])
def stored(request):
    """A copy of the run, and what its release computed from it."""
    run = Path(shutil.copytree(STORED / request.param, "run"))
    return run, load_file(run / EXPECTED)


def assert_same_to_rounding(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        room = (ROUNDING_OF_MOMENTS if "/optimizer/" in name else ROUNDING) * float(tensor.double().abs().max())
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=room, msg=f"{name}: {{}}".format)


def test_it_resumes_to_the_same_weights(stored):
    run, expected = stored
    wanted = {name: tensor for name, tensor in expected.items() if name.startswith(("losses", "resumed/"))}
    assert_same_to_rounding(resumed(run), wanted)
    steps = [entry["step"] for entry in logged(run, "train")]
    assert steps == [step for step, tag, _ in board_points(run) if tag == "train/loss"] == list(range(1, 9))


def test_it_and_its_export_give_the_same_outputs_and_scores(stored):
    run, expected = stored
    record, probes = json.loads((run / "run.json").read_text()), write_probes(Path("probes"))
    wanted = {name: tensor for name, tensor in expected.items() if not name.startswith(("losses", "resumed/"))}
    for model in (run, parfocal.export(run).path):
        assert_same_to_rounding(outputs_of(model, probes, bool(record["classes"])), wanted)
    if record["model"]["metrics"]:
        result = parfocal.eval(run)
        assert result.metrics == pytest.approx(record["model"]["metrics"], abs=ROUNDING)
        assert not record["classes"] or result.loss == pytest.approx(record["model"]["loss"], rel=ROUNDING)
