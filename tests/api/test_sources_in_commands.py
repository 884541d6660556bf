"""Tables and shards serve wherever data is named."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import parfocal
from parfocal import BadInputError

from support import TINY_CNN, TINY_DINO, assert_identical, last_state
from support.foreign import mmpretrain
from support.packing import pack, write_parquet

SHORT = TINY_CNN | {"train.steps": 2}


def table(name, rows):
    Path(name).write_text("\n".join(",".join(map(str, row)) for row in rows))
    return name


def test_a_pattern_of_shards_is_a_source_and_can_be_predicted(photos, run):
    pack(photos / "train", "shards/train-{}.tar")
    assert parfocal.train("shards/train-{0..1}.tar", SHORT | {"data.val": 0}, dry_run=True).samples == {
        "train": 36,
        "val": 0,
        "test": 0,
    }
    listed = table("list.csv", [("image",), *((path,) for path in sorted(photos.glob("train/*/*")))])
    expected = [one.score for one in parfocal.predict(run.run, photos / "train").predictions]
    for images in ("shards/train-*.tar", listed):
        assert [one.score for one in parfocal.predict(run.run, images).predictions] == expected
    with pytest.raises(BadInputError, match="Name it alone"):
        parfocal.predict(run.run, [listed, photos / "val"])


def test_the_recipe_names_the_columns_of_shards(photos):
    files = sorted(photos.glob("val/*/*"))
    columns = {"image": [path.read_bytes() for path in files], "label": [0, 1, 0] * 5}
    write_parquet("set.parquet", columns | {"tint": [path.parent.name for path in files]})
    found = parfocal.train("set.parquet", SHORT | {"data.table.label_column": "tint"}, dry_run=True)
    assert found.class_names == ["blue", "green", "red"]


def test_dino_finds_the_labels_of_validation_shards(photos):
    for split in ("train", "val"):
        pack(photos / split, f"set/{split}/part-{{}}.tar")
    assert parfocal.train("set", TINY_DINO, dry_run=True).samples == {"train": 36, "val": 15, "test": 0}


def test_a_table_found_to_be_multi_label_is_read_alike_on_a_resume(photos):
    labels = ["a;b", "a", "b;c", "c", "a;c"]
    rows = [(number, path, labels[number % 5]) for number, path in enumerate(sorted(photos.glob("train/*/*")))]
    for stop in (1, None):
        result = parfocal.train(table("labels.csv", rows), SHORT | {"train.stop_at": stop}, resume=True)
    assert parfocal.eval(result.run).metrics == result.metrics


def test_validation_with_several_labels_is_refused_for_a_model_with_one(photos):
    rows = [(path, "red;blue" if number % 2 else "red") for number, path in enumerate(photos.glob("val/*/*"))]
    with pytest.raises(BadInputError, match="red;blue"):
        parfocal.train(photos / "train", SHORT | {"data.val": table("val.csv", [("image", "label"), *rows])})


def test_check_compares_whole_sets_of_labels_and_reads_foreign_recipes(photos):
    shutil.copytree(photos, "photos")
    shutil.copy("photos/val/red/0.jpg", "copy.jpg")
    rows = [("image", "labels"), ("photos/val/red/0.jpg", "cat;dog"), ("copy.jpg", "cat")]
    rows += [(path, "dog") for path in Path("photos/val/blue").iterdir()]
    (conflict,) = parfocal.check(table("labels.csv", rows), ["data.multi_label=true"]).conflicts
    assert [one.label for one in conflict] == ["cat; dog", "cat"]
    assert parfocal.check(mmpretrain()).splits["train"].samples == 36


def test_folders_of_names_with_a_list_of_numbers_can_be_scored_afterwards(photos):
    shutil.copytree(photos, "set")
    Path("set/meta").mkdir()
    lines = [f"{name}/{n}.jpg {label}" for label, name in enumerate(["blue", "green", "red"]) for n in range(5)]
    Path("set/meta/val.txt").write_text("\n".join(lines))
    result = parfocal.train("set", SHORT)
    assert parfocal.eval(result.run).metrics == result.metrics


def test_a_run_that_stops_for_unreadable_images_goes_on_once_they_are_allowed(photos):
    shutil.copytree(photos, "photos")
    for path in Path("photos/train").glob("*/[1-3].jpg"):
        path.write_bytes(b"")
    settings, lenient = TINY_CNN | {"train.steps": 8, "log.every": 2}, {"data.max_unreadable": 0.5}
    with pytest.raises(BadInputError, match=r"raise data\.max_unreadable"):
        parfocal.train("photos", settings, output="stopped")
    assert list(Path("stopped/checkpoints").glob("step-*"))
    parfocal.train("photos", settings | lenient, output="stopped", resume=True)
    parfocal.train("photos", settings | lenient, output="whole")
    assert_identical(last_state("stopped"), last_state("whole"))


def test_a_damaged_orientation_tag_does_not_cost_training_the_image(photos):
    shutil.copytree(photos, "photos")
    Image.new("RGB", (30, 30)).save("photos/train/red/0.jpg", exif=b"Exif\0\0damaged")
    assert parfocal.train("photos", TINY_CNN | {"augment.crop": "shifted", "train.epochs": 1}).skipped == []
