"""`parfocal.load`."""

import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import parfocal
from parfocal import BadInputError

from support import TINY_CNN, child_environment


@pytest.fixture(params=["run", "export"])
def model(request, run, exported):
    return parfocal.load(run.run if request.param == "run" else exported.path)


def test_every_form_of_an_image_gives_what_the_command_gives(model, run, photos):
    path = photos / "val/red/0.jpg"
    (expected,), pixels = parfocal.predict(run.run, path, top=3), np.array(Image.open(path))
    forms = [path, str(path), path.read_bytes(), Image.open(path), pixels, torch.from_numpy(pixels).permute(2, 0, 1)]
    answers = [
        *(model.predict(form, top=3)[0] for form in [*forms, io.BytesIO(forms[2])]),
        *model.predict(forms, top=3),
    ]
    assert [one.top for one in answers] == [pytest.approx(expected.top, abs=1e-5)] * 13
    assert (model.classes, model.embed(forms).embeddings.shape) == (["blue", "green", "red"], (6, 8))


def test_threads_get_their_own_answers(model, photos):
    paths = sorted(photos.glob("val/*/*"))
    alone = [(model.predict(path)[0], model.embed(path).embeddings.tolist()) for path in paths]
    with ThreadPoolExecutor(8) as pool:
        together = pool.map(lambda path: (model.predict(path)[0], model.embed(path).embeddings.tolist()), paths * 4)
    assert list(together) == alone * 4


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (b"words", "not an image"),
        (b"", "empty"),
        (3, "is no image"),
        ([], "at least one"),
        (np.ones((9, 9)) * 7, "0 to 1"),
    ],
)
def test_what_is_no_image_is_refused_with_its_cause(exported, images, cause):
    with pytest.raises(BadInputError, match=cause):
        parfocal.load(exported.path).predict(images)


def test_an_export_predicts_without_pytorch(exported, photos):
    script = "import sys; sys.modules['torch'] = None; from parfocal.cli import main; main()"
    arguments = ["predict", exported.path, photos / "val/red", "--explain", "heat", "-o", "p.csv", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=child_environment(), capture_output=True)
    assert [one["label"] for one in json.loads(done.stdout)["predictions"]] == ["red"] * 5, done.stderr
    assert len(list(Path("heat").iterdir())) == 5


def test_a_users_dataset_is_read_by_one_thread_also_while_calibrating(photos):
    readers = set()

    def noted(picture):
        readers.add(threading.get_ident())
        return picture

    images = ImageFolder(photos / "train", noted)
    parfocal.predict(parfocal.train(images, TINY_CNN | {"train.steps": 1, "evaluate.calibrate": True}).run, images)
    assert readers == {threading.get_ident()}
