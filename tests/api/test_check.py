"""`check` finds what is planted, and nothing else."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import parfocal
from parfocal import BadInputError, RunFailedError

from support import write_photos
from support.packing import encoded, pack, record, write_records


@pytest.fixture(autouse=True)
def _clean_data(_in_own_folder, photos, monkeypatch):
    shutil.copytree(photos, "d")
    monkeypatch.setattr("parfocal.core.system.parallel.usable_cores", lambda: 2)
    monkeypatch.setattr("parfocal.data.audit.scan._IMAGES_AT_ONCE", 7)


def plant():
    Path("d/train/red/empty.jpg").touch()
    Path("d/train/red/page.png").write_text("<html>")
    Path("d/val/blue/cut.jpg").write_bytes(Path("d/val/blue/0.jpg").read_bytes()[:-60])
    shutil.copy("d/train/blue/1.jpg", "d/train/blue/copy.jpg")
    shutil.copy("d/train/blue/2.jpg", "d/train/red/wrong.jpg")
    with Image.open("d/train/green/3.jpg") as image:
        image.save("d/val/green/leak.png")


def short(paths):
    return [os.path.relpath(path, "d") for path in paths]


def test_clean_data_has_counts_sizes_and_no_findings():
    Image.new("RGB", (5, 4)).save("d/train/red/small.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (300, 200)).save("d/train/red/turned.jpg", exif=exif)
    result = parfocal.check("d")
    train, val = result.splits["train"], result.splits["val"]
    assert (train.samples, train.class_counts) == (38, {"blue": 12, "green": 12, "red": 14})
    assert (train.sizes.smallest, train.sizes.largest) == ((5, 4), (200, 300))
    areas = sorted(Image.open(path).width * Image.open(path).height for path in Path("d/val").glob("*/*"))
    assert val.sizes.median[0] * val.sizes.median[1] == areas[7]
    assert [result.unreadable, result.duplicates, result.shared, result.conflicts, result.similar] == [[]] * 5
    assert (result.refusal, result.has_failed) == (None, False)


def test_each_planted_fault_is_found():
    plant()
    Path("d/val/red/gone.jpg").symlink_to("nowhere")
    result = parfocal.check("d")
    causes = {os.path.relpath(one.path, "d"): one.cause for one in result.unreadable}
    expected = {"train/red/empty.jpg": "empty", "train/red/page.png": "not an image", "val/blue/cut.jpg": "truncated"}
    expected["val/red/gone.jpg"] = "No such file"
    assert {path: expected[path] in cause for path, cause in causes.items()} == dict.fromkeys(expected, True)
    assert list(map(short, result.duplicates)) == [
        ["train/blue/1.jpg", "train/blue/copy.jpg"],
        ["train/blue/2.jpg", "train/red/wrong.jpg"],
    ]
    assert list(map(short, result.shared)) == [["train/green/3.jpg", "val/green/leak.png"]]
    assert [[(Path(one.path).name, one.label) for one in group] for group in result.conflicts] == [
        [("2.jpg", "blue"), ("wrong.jpg", "red")]
    ]


def test_an_image_that_was_resized_or_compressed_again_is_pointed_out():
    for number, pixels in enumerate(np.random.RandomState(0).randint(256, size=(20, 5, 6, 3), dtype=np.uint8)):
        picture = Image.fromarray(pixels).resize((240, 200), Image.Resampling.BICUBIC)
        picture.save(f"d/train/red/scene{number}.png")
        if number == 3:
            picture.resize((100, 83)).save("d/val/red/smaller.jpg", quality=70)
            picture.save("d/val/blue/again.webp")
    for grey in (250, 252):
        Image.new("L", (50, 50), grey).save(f"d/train/red/blank{grey}.png")
    result = parfocal.check("d")
    assert [[(Path(one.path).name, one.label) for one in group] for group in result.similar] == [
        [("scene3.png", "red"), ("again.webp", "blue"), ("smaller.jpg", "red")]
    ]
    assert not result.has_failed


@pytest.mark.parametrize("layout", ["tar", "parquet", "txt"])
def test_they_are_found_in_other_layouts(layout):
    plant()
    for split in ("train", "val"):
        if layout == "txt":
            files = Path("d", split).glob("*/*")
            Path(f"{split}-0.txt").write_text("".join(f"{file} {file.parent.name}\n" for file in files))
        else:
            pack(f"d/{split}", f"{split}-{{}}.{layout}")
    numbers = "0" if layout == "txt" else "{0..1}"
    result = parfocal.check(f"train-{numbers}.{layout}", [f"data.val=val-{numbers}.{layout}"])
    assert list(map(len, (result.unreadable, result.duplicates, result.shared, result.conflicts))) == [3, 2, 1, 1]
    assert result.splits["val"].class_counts == {"blue": 6, "green": 6, "red": 5}


def test_records_are_compared_with_their_pairs():
    write_records([record(0, encoded(1)), record(1, encoded(2))])
    Path("rec/lfw.bin").write_bytes(pickle.dumps(([encoded(grey) for grey in (2, 3, 3, 4)], [True, False])))
    result = parfocal.check("rec", ["task=recognize"])
    assert ([len(group) for group in result.shared], result.conflicts, list(result.splits)) == (
        [2],
        [],
        ["train", "lfw"],
    )


def test_data_that_training_would_refuse_is_still_checked():
    shutil.copy("d/val/red/0.jpg", "d/val/red/copy.jpg")
    flat = parfocal.check("d/val/red")
    assert (flat.splits["train"].class_counts, len(flat.duplicates), flat.has_failed) == ({}, 1, False)
    write_photos(Path("d/val"), 1, seed=5, classes=["Red"])
    result = parfocal.check("d")
    assert ("lacks: 'Red'" in result.refusal, len(result.duplicates), result.has_failed) == (True, 1, True)
    Path("empty").mkdir()
    with pytest.raises(BadInputError, match="holds no images"):
        parfocal.check("empty")


def test_a_decoder_that_crashes_does_not_hang_it(monkeypatch):
    monkeypatch.setattr("parfocal.data.audit.scan.decode", lambda *_, **__: os._exit(1))
    with pytest.raises(RunFailedError, match="A worker process died"):
        parfocal.check("d")


def test_the_command(command):
    code, text, _ = command("check", "d")
    assert (code, "Unreadable: none" in text) == (0, True)
    plant()
    write_photos(Path("d/train"), 1, seed=5, classes=["\x1b[31m", *map(str, range(40))])
    code, text, _ = command("check", "d")
    assert (code, "\x1b" in text) == (1, False)
    for part in ("Unreadable: 3", "empty.jpg: it is empty", "validation: 1", "wrong.jpg (red)", "(14 more)"):
        assert part in text
    code, text, _ = command("check", "d", "--json")
    assert (code, json.loads(text)["splits"]["train"]["class_counts"]["red"]) == (1, 15)
