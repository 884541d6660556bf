"""Identity folders, lists, RecordIO, and the three kinds of pair file."""

import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.task_data import task_data

from support import write_people
from support.packing import RECORD_MAGIC as MAGIC
from support.packing import record, write_records

ANN, ANN_AGAIN, BOB = "Ann/Ann_0001.jpg", "Ann/Ann_0002.jpg", "Bob/Bob_0003.jpg"


def splits_of(source, *overrides):
    recipe = load_recipe(source, ["task=recognize", *overrides])
    return task_data(recipe.changed(data=locate_splits(recipe)), (8, 8)).open()


def pairs_in(path, *overrides):
    images = splits_of("synthetic", f"data.val={path}", *overrides).val["val"]
    named = ([os.path.relpath(images.name(index), "v") for index in pair] for pair in images.pairs)
    return [(*pair, same) for pair, same in zip(named, images.same, strict=True)]


@pytest.fixture(autouse=True)
def _people(_in_own_folder):
    write_people(Path("v"), ["Ann", "Bob"])


@pytest.mark.parametrize("has_header", [False, True])
def test_recordio(has_header):
    with_magic = b"P5 16 1 255\n" + MAGIC + b"abcd" + MAGIC + b"efgh"
    images = [record(2, Path("v", ANN).read_bytes()), record([0, 7], with_magic)]
    write_records([record([3, 4]), *images, record([1, 3])] if has_header else images)
    train = splits_of("rec", "data.val=0").train
    assert (train.labels.tolist(), len(train.classes)) == ([2, 0], 3)
    with Image.open(Path("v", ANN)) as original:
        assert train.open(0).tobytes() == original.tobytes()
    assert train.open(1).tobytes() == with_magic[12:]


def test_a_bad_record_is_named_by_its_offset():
    write_records([record(0, b"abcd"), record(5, b"abcdefgh")])
    with pytest.raises(BadInputError, match=r"train\.rec, at offset 36: the label 5 is not one of the 5 classes"):
        splits_of("rec", "recognize.classes=5")
    Path("rec/train.rec").write_bytes(Path("rec/train.rec").read_bytes()[:-2])
    with pytest.raises(BadInputError, match=r"train\.rec: the record at offset 36 is truncated"):
        splits_of("rec")
    for index, message in (("0\t4", "no record starts at offset 4"), ("0\t0\nx", r"train\.idx:2")):
        Path("rec/train.idx").write_text(index)
        with pytest.raises(BadInputError, match=message):
            splits_of("rec")


def test_a_list_keeps_its_numbers_and_names_the_line_of_one_too_high():
    Path("v/list.txt").write_text(f"{ANN}\t7\n{BOB}\t2\n")
    train = splits_of("v/list.txt", "data.val=0", "recognize.classes=9").train
    assert (train.labels.tolist(), len(train.classes)) == ([7, 2], 9)
    with pytest.raises(BadInputError, match=r"list\.txt:1: the label 7 is not one of the 7 classes"):
        splits_of("v/list.txt", "recognize.classes=7")


def test_whole_identities_are_held_out_and_pairs_are_seeded():
    write_people(Path("d"), [f"{group}/{name}" for group in "abcd" for name in "vwxyz"])
    splits = splits_of("d", "data.val=0.2")
    train, val = splits.train, splits.val["val"]
    folders = [{Path(images.name(i)).parent for i in range(len(images))} for images in (train, val)]
    assert (len(folders[0]), len(folders[1]), len(train.classes), folders[0] & folders[1]) == (16, 4, 16, set())
    assert all(Path(train.name(i)).parent.match(train.classes[train.label(i)]) for i in range(len(train)))
    assert (val.labels[val.pairs[:, 0]] == val.labels[val.pairs[:, 1]]).tolist() == [True, False] * 24
    assert len(np.unique(val.pairs, axis=0)) == 48
    again, other = (splits_of("d", "data.val=0.2", f"seed={seed}").val["val"].fingerprint() for seed in (0, 1))
    assert again == val.fingerprint() != other
    assert len(splits_of("d", "data.val=0", "recognize.identity_depth=1").train.classes) == 4


def test_an_identity_on_both_sides_is_pointed_out(messages):
    splits_of(write_people(Path("d"), ["Bob", "Cy"]), "data.val=v")
    assert "also in the training data (Bob), so its scores say nothing of new ones" in messages[0]


@pytest.mark.parametrize(
    "text",
    [
        f"{ANN}\t{ANN_AGAIN}\t1\n{ANN}\t{BOB}\t0\n",
        f"\ufeff{ANN} {ANN_AGAIN} 1\r\n\r\n{ANN}  {BOB} 0 ",
        "10\t300\nAnn\t1\t2\nAnn\t1\tBob\t3\n",
        "1\nAnn 1 2\nAnn 1 Bob 3",
        "name,imagenum1,imagenum2,\nAnn,1,2,\nAnn,1.0,Bob,3",
        f"Pairs of May\n\nfirst;second;Same\n{ANN};{ANN_AGAIN};1.0\n;;\n{ANN};{BOB};0.0",
        f',a,b,fold,match\n0, "{ANN}", "{ANN_AGAIN}",1,TRUE\n1,{ANN},{BOB},1,FALSE',
        f"1 {ANN} {ANN_AGAIN}\n0 {ANN} {BOB}".replace("/", "\\"),
        f"{ANN},{ANN_AGAIN},1\n{ANN},{BOB},0".replace(".jpg", ""),
    ],
)
def test_pair_lists_beside_their_images_or_with_a_root(text):
    for path, overrides in (("v/pairs.txt", []), ("pairs.csv", ["recognize.verification.root=v"])):
        Path(path).write_text(text)
        assert pairs_in(path, *overrides) == [(ANN, ANN_AGAIN, True), (ANN, BOB, False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ANN}\t{ANN_AGAIN}\t1\n{ANN}\t{BOB}\t2", r"pairs\.txt:2: expected `pathA"),
        (f"{ANN}\t{BOB}", r"pairs\.txt:1: expected `pathA"),
        ("2\nAnn 1 2\nAnn 1 Bob", r"pairs\.txt:3: expected `name i j`"),
        ("2\nAnn 1 9", r"pairs\.txt:2: there is no image 'Ann/Ann_0009\.jpg'"),
        ("2\nAnn 1 2\nBob 1 2", r"pairs\.txt has no pair of two identities"),
        (f"{ANN},,1\n{ANN},{BOB},0", r"pairs\.txt:1: expected `pathA"),
        (f"{ANN},{ANN_AGAIN},1,0\n{ANN},{BOB},0,1", r"any of the columns 3, 4 could say"),
        ("10 300", r"pairs\.txt has no pair"),
    ],
)
def test_a_bad_pair_list_names_its_line(text, message):
    Path("v/pairs.txt").write_text(text)
    with pytest.raises(BadInputError, match=message):
        pairs_in("v/pairs.txt")


@pytest.mark.parametrize("is_mirrored", [True, False])
def test_plscs_mirrored_half_is_left_out(is_mirrored):
    for name in (ANN, ANN_AGAIN, BOB):
        with Image.open(Path("v", name)) as image:
            (ImageOps.mirror if is_mirrored else ImageOps.flip)(image).save(Path("v", name + ".png"))
    half = f"{ANN}\t{ANN_AGAIN}\t1\n{ANN}\t{BOB}\t0\n"
    Path("v/label.txt").write_text(half + half.replace(".jpg", ".jpg.png"))
    found = pairs_in("v/label.txt")
    assert (found[:2], len(found)) == ([(ANN, ANN_AGAIN, True), (ANN, BOB, False)], 2 if is_mirrored else 4)


@pytest.mark.parametrize("python", [2, 3])
def test_a_bin_beside_the_records_is_found_and_read(python):
    images = [Path("v", name).read_bytes() for name in (ANN, ANN_AGAIN, ANN, BOB)]
    strings = b"".join(b"T" + struct.pack("<I", len(image)) + image for image in images)
    write_records([record(0, images[0]), record(1, images[3])])
    pickled = pickle.dumps((images, [True, False])) if python == 3 else b"\x80\x02](" + strings + b"e](\x88\x89e\x86."
    Path("rec/lfw.bin").write_bytes(pickled)
    val = splits_of("rec").val["lfw"]
    assert (val.pairs.tolist(), val.same.tolist(), val.open(2).size) == ([[0, 1], [0, 2]], [True, False], (24, 24))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"(cos\nmkdir\n(S'made'\ntR.", "at offset 1: the pickle asks to import"),
        (pickle.dumps(([b"a"] * 4, [True, False]))[:-9], "after offset .*not a whole pickle"),
        (pickle.dumps(([b"a"] * 3, [True, False])), "two for each pair"),
    ],
)
def test_a_bad_bin_is_refused_and_runs_nothing(data, message):
    Path("bad.bin").write_bytes(data)
    with pytest.raises(BadInputError, match=message):
        pairs_in("bad.bin")
    assert not Path("made").exists()
