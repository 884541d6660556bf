"""`embed`'s file as a gallery."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import parfocal
from parfocal import BadInputError
from parfocal.data.dataset import Column
from parfocal.data.texts import Texts
from parfocal.prediction.gallery import Gallery

from support import TINY_CNN


@pytest.mark.parametrize("top", [1, 4, 60])
def test_a_search_in_chunks_finds_what_sorting_all_cosines_does(top):
    random = np.random.RandomState(0)
    known, queries = (random.normal(size=(count, 6)).astype("f") for count in (50, 600))
    names, chunks = [f"id{n}" for n in random.randint(9, size=50)], [(at, known[at : at + 7]) for at in range(0, 50, 7)]
    gallery = Gallery("g", Texts.of(map(str, range(50))), Column.of(names), lambda: chunks, False)
    for cosines, one in zip(queries @ known.T, gallery.predictions(queries, [""] * 600, top, 3.0), strict=True):
        order = np.argsort(-cosines).tolist()
        assert [(near.path, near.label) for near in one.neighbours] == [(str(at), names[at]) for at in order[:top]]
        assert [near.score for near in one.neighbours] == pytest.approx(cosines[order[:top]], abs=1e-5)
        assert list(one.top) == list(dict.fromkeys(names[at] for at in order))[:top]
        assert one.unknown == (cosines.max() <= 3)


def test_the_file_names_images_as_its_folder_does_and_can_be_added_to(run, exported, photos, command, monkeypatch):
    monkeypatch.setattr("parfocal.prediction.gallery_file.ROWS_AT_ONCE", 5)
    for name in ("red", "green"):
        shutil.copytree(photos / "train" / name, f"known/{name}")
    parfocal.embed(run.run, "known", output="g.npz")
    model = parfocal.load(exported.path)
    assert [one.label for one in model.predict(photos / "val/blue", gallery="g.npz")] == [None] * 5
    shutil.copytree(photos / "train/blue", "known/blue")
    said = command("embed", exported.path, "known/blue", "known/red/0.jpg", "-o", "g.npz", "--append")[1]
    assert said.endswith("It now holds 36.\n")
    with np.load("g.npz") as arrays:
        np.testing.assert_allclose(arrays["embeddings"], model.embed(arrays["paths"]).embeddings, atol=1e-5)
    of_file, of_folder = (model.predict(photos / "val", gallery=one, top=3) for one in ("g.npz", "known"))
    for ours, theirs in zip(of_file, of_folder, strict=True):
        assert (ours.label, ours.top) == (theirs.label, pytest.approx(theirs.top, abs=1e-5))
        assert [near.score for near in ours.neighbours] == pytest.approx([n.score for n in theirs.neighbours], abs=1e-5)
    assert of_file[0].label == "blue"


def test_a_classifier_and_its_export_name_nested_folders_alike(run, exported, photos):
    for name in ("red", "green"):
        shutil.copytree(photos / "train" / name, f"known/{name}/2023")
    for model in (run.run, exported.path):
        assert parfocal.predict(model, photos / "train/red/0.jpg", gallery="known", threshold=-1)[0].label == "red/2023"


def test_a_file_of_another_model_or_a_damaged_one_is_refused_and_stays(run, photos):
    other = parfocal.train(photos, TINY_CNN | {"train.steps": 1}).run
    parfocal.embed(other, photos / "val", output="g.npz")
    before = Path("g.npz").read_bytes()
    with pytest.raises(BadInputError, match="another model's"):
        parfocal.embed(run.run, photos / "train", output="g.npz", append=True)
    assert Path("g.npz").read_bytes() == before
    parfocal.embed(run.run, photos / "val", ["data.channel_order=bgr"], output="bgr.npz")
    Path("cut.npz").write_bytes(before[:900])
    np.savez("old.npz", paths=["a"], embeddings=np.ones((1, 8)))
    for name, cause in {
        "g.npz": "another model's",
        "bgr.npz": "preprocessing",
        "cut.npz": "damaged",
        "old.npz": "which model",
    }.items():
        with pytest.raises(BadInputError, match=cause):
            parfocal.predict(run.run, photos / "val", gallery=name)


@pytest.mark.parametrize(
    ("steps", "identities"),
    [
        ([["known"], ["carol.jpg"], ["known/ann", "new/bob"]], ["cy", "carol", "ann", "bob"]),
        ([["known"], ["{here}/known/cy"], ["new"]], ["ann", "cy", "bob"]),
        ([["known/ann", "new/bob"]], ["ann", "bob"]),
        ([["known", "new"]], ["ann", "cy", "bob"]),
        ([["known/ann/1.jpg", "known/cy/1.jpg"], ["carol.jpg"]], ["ann", "cy", "carol"]),
        ([["flat"], ["carol.jpg"]], ["dee", "carol"]),
    ],
)
def test_identities_stay_what_they_were_however_more_images_are_named(exported, photos, steps, identities):
    for name in ("known/ann/1.jpg", "known/cy/1.jpg", "new/bob/1.jpg", "carol.jpg", "flat/dee.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / "val/red/0.jpg", name)
    for places in steps:
        parfocal.embed(exported.path, [one.format(here=Path.cwd()) for one in places], output="g.npz", append=True)
    with np.load("g.npz") as arrays:
        assert arrays["identities"].tolist() == identities
