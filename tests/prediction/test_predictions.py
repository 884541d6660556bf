"""Names stay text wherever they are shown, and nothing of a batch is kept but its results."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import parfocal
from parfocal.config.sections.data import Data
from parfocal.distributed.process_group import alone
from parfocal.inference.runner import model_runner
from parfocal.inference.source import find_model
from parfocal.prediction.images import unlabelled_images

from support import TINY_CNN, TINY_DINO, TINY_FACES, write_photos

NAMES = ['=HYPERLINK("x")', "@SUM(1)", "[bold]a", "\x1b[2Jb", "c\td\ne", "\u202egpj", "-1"]


def test_class_names_stay_text(command):
    folder = write_photos(Path("d"), 2, classes=NAMES)
    run = parfocal.train(folder, TINY_CNN | {"train.steps": 1}).run
    assert json.loads((run / "run.json").read_text())["classes"] == sorted(NAMES)
    assert find_model(run).metadata.classes == tuple(sorted(NAMES))
    assert json.loads(command("eval", run, "--json")[1])["per_class"].keys() == set(NAMES)
    for arguments in (["eval", run], ["predict", run, folder, "--top", 7]):
        output = command(*arguments)[1]
        assert all(shown in output for shown in ("[bold]a", r"\x1b[2Jb", r"c\td\ne", r"\u202egpj"))
    assert [len(line.split("\t")) for line in output.splitlines()] == [15] * 14
    assert command("predict", run, folder, "--top", 7, "-o", "p.csv")[1] == "Wrote 14 predictions to p.csv.\n"
    with Path("p.csv").open(newline="") as file:
        first, *others = csv.DictReader(file)
    guarded = {"'" + NAMES[0], "'@SUM(1)", "[bold]a", r"\x1b[2Jb", "c\td\ne", r"\u202egpj", "-1"}
    assert ({first[f"top_{rank}"] for rank in range(1, 8)}, len(others)) == (guarded, 13)


def test_the_table_of_predictions_is_a_label_table(run, photos):
    result = parfocal.predict(run.run, photos / "val", output="deep/p.csv")
    with Path("deep/p.csv").open() as file:
        rows = [(row["path"], row["label"], float(row["score"])) for row in csv.DictReader(file)]
    assert rows == [(one.path, one.label, pytest.approx(one.score, abs=1e-6)) for one in result.predictions]
    assert parfocal.eval(run.run, "deep/p.csv").metrics == run.metrics
    with pytest.raises(parfocal.BadInputError, match=r"ends in \.csv"):
        parfocal.predict(run.run, photos, output="p.xlsx")


@pytest.mark.parametrize("task", [TINY_CNN, TINY_FACES, TINY_DINO], ids=["classify", "recognize", "dino"])
def test_a_table_trains_and_scores_as_its_folders_do(photos, task):
    for split in ("train", "val"):
        rows = [f"x;{path.parent.name};{path.relative_to(photos)}" for path in sorted(photos.glob(f"{split}/*/*"))]
        Path(f"{split}.csv").write_text("\n".join(["who;what;file", *rows]))
    table = {"data.val": "val.csv", "data.root": photos, "data.table.label_column": "what"}
    runs = [
        parfocal.train(source, task | {"train.steps": 2} | keys, output=name)
        for name, source, keys in (("folders", photos, {}), ("table", "train.csv", table))
    ]
    weights = [(one.run / "model.safetensors").read_bytes() for one in runs]
    assert (runs[0].metrics, weights[0]) == (runs[1].metrics, weights[1])
    assert parfocal.eval(runs[1].run).metrics == parfocal.eval(runs[0].run).metrics


def test_no_batch_that_is_kept_holds_shared_memory(run, photos):
    with alone("cpu") as process_group:
        runner = model_runner(
            find_model(run.run, ["data.workers=1", "execution.micro_batch=4"]), "logits", process_group
        )
        batches = [batch for _, batch in runner.outputs(unlabelled_images([photos / "val"], Data()), "reading")]
    assert [batch.indices.is_shared() or batch.labels.is_shared() for batch in batches] == [False] * 4


def test_results_keep_their_order_in_parts_and_past_any_number_of_unreadable_images(run, photos, monkeypatch):
    shutil.copytree(photos / "val", "d")
    whole = parfocal.predict(run.run, "d", gallery=photos / "train").predictions
    embeddings = parfocal.embed(run.run, "d").embeddings
    monkeypatch.setattr("parfocal.prediction.model._QUERIES_AT_ONCE", 8)
    for path in list(Path("d").glob("*/*")):
        path.with_suffix(".png").touch()
    parts = parfocal.predict(run.run, "d", ["execution.micro_batch=4"], gallery=photos / "train").predictions
    assert [(one.path, one.top) for one in parts] == [(one.path, pytest.approx(one.top, abs=1e-5)) for one in whole]
    shared = parfocal.embed(run.run, "d", ["execution.processes=3", "execution.micro_batch=2"])
    assert (shared.paths, len(shared.skipped)) == ([one.path for one in whole], 15)
    np.testing.assert_allclose(shared.embeddings, embeddings, atol=1e-5)
