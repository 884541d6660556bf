"""A resume needs the teacher that the run began with."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError
from parfocal.models.weights.stored import read_metadata, write_weights

from support import TINY_CNN


def test_another_teacher_is_refused_unless_the_run_has_no_fingerprint(run, photos):
    file = Path(shutil.copytree(run.run, "teacher"), "model.safetensors")
    weights, metadata = {name: one.clone() for name, one in load_file(file).items()}, read_metadata(file)
    settings = TINY_CNN | {"train.steps": 3, "classify.distill": "teacher"}

    def go_on(stop):
        return parfocal.train(photos, settings | {"train.stop_at": stop}, output="student", resume=True).steps

    go_on(1)
    name = next(name for name in weights if name.endswith("weight"))
    for other in (
        (weights | {name: weights[name] + 1e-3}, metadata),
        (weights, metadata.model_copy(update={"classes": metadata.classes[::-1]})),
    ):
        write_weights(file, *other)
        with pytest.raises(BadInputError, match=r"needs the same teacher, and .*teacher has been replaced"):
            go_on(2)
    write_weights(file, weights, metadata)
    assert go_on(2) == 2

    write_weights(file, *other)
    record = json.loads(Path("student/run.json").read_text())
    del record["teacher"]
    Path("student/run.json").write_text(json.dumps(record))
    assert go_on(3) == 3
