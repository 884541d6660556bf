"""Runs that earlier releases wrote. If one of these fails, mend the code: never write the runs anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import parfocal

from support import PROJECT, logged
from support.faults import board_points
from support.stored_runs import EXPECTED, embeddings_of, go_on, write_probes

STORED = PROJECT / "tests/stored_runs"


@pytest.fixture(params=[f"{run.parent.name}/{run.name}" for run in sorted(STORED.glob("[0-9]*/*/"))])
def stored(request):
    """A copy of the run, what is expected of it, and the room for another CPU's rounding."""
    run = Path(shutil.copytree(STORED / request.param, "run"))
    # There, a rounding can tip a value onto the next integer.
    return run, json.loads((run / EXPECTED).read_text()), 2e-2 if request.param.endswith("quantized") else 5e-3


def test_it_resumes_as_it_did(stored):
    run, expected, room = stored
    assert go_on(run) == pytest.approx(expected["resumed"], rel=room)
    steps = [entry["step"] for entry in logged(run, "train")]
    assert steps == [step for step, tag, _ in board_points(run) if tag == "train/loss"] == list(range(1, 9))


def test_it_evaluates_exports_and_predicts(stored):
    run, expected, room = stored
    record, probes = json.loads((run / "run.json").read_text()), write_probes(Path("probes"))
    exported, reference = parfocal.export(run).path, np.array(expected["embeddings"])
    for model in (run, exported):
        assert np.abs(embeddings_of(model, probes) - reference).max() < room * np.abs(reference).max()
    if record["model"]["metrics"]:
        assert parfocal.eval(run).metrics == pytest.approx(record["model"]["metrics"], abs=0.1)
    if record["classes"]:
        assert parfocal.eval(run).loss == pytest.approx(record["model"]["loss"], rel=room)
        ours, theirs = (parfocal.predict(model, probes).predictions for model in (run, exported))
        assert [one.score for one in ours] == pytest.approx([one.score for one in theirs], rel=room)
        assert {one.label for one in ours} <= set(record["classes"])
