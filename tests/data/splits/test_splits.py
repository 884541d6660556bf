import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

import parfocal
from parfocal.data.splits.hold_out import folds, hashes_of, hold_out
from parfocal.data.splits.splitter import SampleGroups
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.lineage import lineage_of

from support import PROJECT, TINY_CNN, TINY_FACES, write_people
from support.scenes import names, save, scene, shot, splits_of, write_scenes

NO_TRAINING = TINY_CNN | {"train.steps": 0}
PATIENTS = [(f"P{person:02}", "ab"[person % 2], visit) for person in range(20) for visit in range(3)]


def sides(splits, key):
    return [set(map(key, names(images))) for images in (splits.train, splits.val["val"])]


def write_table(header, rows, path="labels.csv"):
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in [header.split(","), *rows]))
    write_scenes(dict.fromkeys(row[0] for row in rows))
    return path


def trained_on(run):
    return lineage_of(RunFolder(Path(run))).assignment.parts["data.train"].kept


def test_bursts_and_repeated_rows_stay_on_one_side(messages):
    for number in range(20):
        for frame in range(3):
            save(shot(scene(number), 3 * number + frame), f"d/{'ab'[number % 2]}/{frame}_{number}.png")
    train, val = sides(splits_of("d", "data.val=0.3"), lambda name: name.split("_")[1])
    assert (len(train), len(val), train & val) == (20 - len(val), len(val), set())
    assert "60 images form 20 groups" in messages[0]
    table = write_table("image,label", [(f"i/{number}.png", "ab"[number % 2]) for number in range(20)] * 3)
    train, val = sides(splits_of(table, "data.val=0.3"), str)
    assert len(val) == 6
    assert not train & val
    assert splits_of(table, "data.val=0.3", "data.group=false").train.groups is None


@pytest.mark.parametrize(
    ("title", "setting"),
    [("patient_id", "auto"), ("Lesion", "auto"), ("video", "auto"), ("wafer", "auto"), ("Bed No.", "bed no")],
)
def test_a_column_keeps_its_images_together(title, setting, messages):
    table = write_table(f"image,{title},sex,label", [(f"i/{p}-{v}.png", p, "mf"[v % 2], c) for p, c, v in PATIENTS])
    train, val = sides(splits_of(table, "data.val=0.3", f"data.group={setting}"), lambda name: name[2:5])
    assert len(train | val) == len(train) + len(val) > len(train)
    assert f"20 groups, which no split parts, by the column {title!r}." in "".join(messages)


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("d/{c}/{p}/{v}.png", "auto"),
        ("d/{c}/images/{p}/visit{v}/scan.png", "auto"),
        ("d/{c}/{v}_patient{p[1]}{p[2]}_{p}.png", "auto"),
        ("d/{c}/site/{p}/{v}.png", "folder"),
        ("d/{c}/{v}{p}.png", r"P\d+"),
    ],
)
def test_paths_keep_their_images_together(layout, setting):
    write_scenes(layout.format(p=p, c=c, v=v) for p, c, v in PATIENTS)
    train, val = sides(splits_of("d", "data.val=0.3", f"data.group={setting}"), lambda name: name.split("P")[1][:2])
    assert len(train) + len(val) == 20 > len(train)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("patiant", "Did you mean 'patient'"), ("'('", "no regular expression"), ("folder", "has no folders")],
)
def test_a_group_that_names_nothing_is_refused(setting, cause):
    table = write_table("image,patient,label", [(f"{p}-{v}.png", p, c) for p, c, v in PATIENTS[:12]])
    with pytest.raises(parfocal.BadInputError, match=cause):
        splits_of(table, f"data.group={setting}")


def test_columns_and_folders_that_are_no_groups_are_passed_over():
    rows = [(f"part{at % 2}/{at}.png", at % 3, 20 + at % 13, at % 2, "ab"[at % 2]) for at in range(40)]
    splits = splits_of(write_table("image,site_id,patient_age,class_id,label", rows), "data.table.label_column=label")
    assert (splits.train.groups, len(splits.val["val"])) == (None, 4)


def test_people_as_classes_and_a_yes_or_no_called_lesion_are_no_groups():
    write_scenes(f"d/subject{at % 3}/subject{at % 3}_{at}.png" for at in range(12))
    table = write_table("image,lesion,label", [(f"{at}.png", "ny"[at % 3 > 0], "ab"[at % 2]) for at in range(12)])
    assert [splits_of(source).train.groups for source in ("d", table)] == [None, None]


def test_a_class_of_one_patient_is_trained_on_and_if_all_are_there_is_no_estimate(messages):
    rows = [(f"i/{p}-{v}.png", p, c) for p, c, v in PATIENTS[:24]] + [(f"i/x{v}.png", "X", "rare") for v in range(4)]
    splits = splits_of(write_table("image,patient,label", rows))
    assert (splits.train.class_counts()[2], splits.val["val"].class_counts().tolist()) == (4, [3, 3, 0])
    assert "No image of 'rare' can be held out" in messages[-1]
    assert parfocal.train("labels.csv", NO_TRAINING, output="rare").estimate.method.endswith("says nothing of 'rare'")
    table = write_table("image,patient,label", [(f"i/{at}.png", at % 2, "ab"[at % 2]) for at in range(12)])
    result = parfocal.train(table, NO_TRAINING)
    assert (result.estimate, "top1" in result.metrics) == (None, True)
    assert "all of one group" in result.no_estimate


def test_an_images_side_outlasts_the_seed_a_move_a_new_label_and_more_images():
    write_scenes(f"d/{'ab'[at % 2]}/{at}.png" for at in range(200))
    held = lambda *overrides: sides(splits_of(*overrides, "data.val=0.2"), lambda name: Path(name).name)[1]  # noqa: E731
    before = held("d")
    Path("d").rename("moved")
    relabelled = next(Path("moved/a").iterdir())
    relabelled.rename(Path("moved/b") / relabelled.name)
    write_scenes((f"moved/{'ab'[at % 2]}/new{at}.png" for at in range(20)), first_seed=200)
    assert 20 <= len(before) <= 60
    assert {name for name in held("moved", "seed=5") if not name.startswith("new")} == before


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 15)), min_size=2, max_size=60), st.floats(0.05, 0.9))
def test_no_split_parts_a_group_or_takes_a_whole_class(images, fraction):
    labels, groups = np.array(images).T
    barred = groups == 3
    held = hold_out(labels, groups, hashes_of(groups), fraction, barred)
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels)
    fold = folds(labels, groups, hashes_of(groups), 3, barred)
    assert len(set(zip(groups, fold, strict=True))) == len(set(groups))
    assert not (barred & (held | (fold >= 0))).any()


def test_a_run_is_not_validated_on_what_its_starting_weights_saw():
    write_scenes(f"d/{'ab'[at % 2]}/{at:02}.png" for at in range(40))
    first = parfocal.train("d", NO_TRAINING | {"data.val": 0.2}, output="first")
    for file in Path("d").glob("*/*"):  # new names have new hashes
        file.rename(file.with_stem(f"{file.stem}-renamed"))
    second = parfocal.train(
        "d", NO_TRAINING | {"model.pretrained": "first", "data.val": 0.4, "seed": 1}, output="second"
    )
    assert trained_on(second.run).tolist() == trained_on(first.run).tolist()
    assert second.estimate.samples == 8
    parfocal.train("d", NO_TRAINING | {"data.val": 0}, output="all")
    third = parfocal.train("d", NO_TRAINING | {"model.pretrained": "all/model.safetensors"}, output="third")
    assert (third.estimate, "was trained on the held-out images" in third.no_estimate) == (None, True)


def test_a_run_of_the_first_release_keeps_its_hold_out_and_passes_it_on():
    old = Path(shutil.copytree(PROJECT / "tests/stored_runs/1/classify", "old"))
    stored = json.loads((old / "run.json").read_text())
    parfocal.train(old, {"train.stop_at": None}, resume=True)
    assert json.loads((old / "run.json").read_text())["data"] == stored["data"]
    new = parfocal.train(old, {"model.pretrained": "old", "train.steps": 0, "seed": 9}, output="new")
    assert json.loads((new.run / "run.json").read_text())["data"] == stored["data"]


def test_a_given_set_is_scored_without_repeats_and_check_finds_the_same(messages):
    write_scenes(f"d/{split}/{'ab'[at % 2]}/{at}.png" for split in ("train", "val", "test") for at in range(10))
    shutil.copy("d/train/a/0.png", "d/val/a/copy.png")
    save(ImageOps.mirror(scene(1, 32)).resize((50, 50)), "d/val/b/mirrored.png")
    shutil.copy("d/val/a/2.png", "d/test/a/of-val.png")
    result = parfocal.train("d", NO_TRAINING)
    assert "2 of the 12 images of data.val repeat training images" in "".join(messages)
    assert (result.estimate.samples, parfocal.eval(result.run).samples) == (10, 10)
    assert parfocal.train("d", NO_TRAINING, dry_run=True).samples == {"train": 10, "val": 10, "test": 10}
    assert [Path(name).stem for name in parfocal.check("d").left_out] == ["copy", "mirrored", "of-val"]
    shutil.copy("d/train/a/4.png", "d/test/a/trained.png")
    assert parfocal.eval(result.run, "d/test").samples == 11


def test_validating_on_the_training_images_gives_no_estimate(photos):
    result = parfocal.train(photos / "train", NO_TRAINING | {"data.val": photos / "train"})
    assert (result.estimate, result.no_estimate) == (None, "all images of data.val repeat training images")


def test_a_large_set_is_grouped_without_decoding():
    rows = [(f"i/{at}.png", "ab"[at % 2]) for at in range(8)]
    images = splits_of(write_table("image,label", rows * 2), "data.val=0").train
    ties = SampleGroups.among([images], "auto", most_decoded=4)
    assert (ties.groups.tolist(), ties.copies.digests.any()) == ([*range(8)] * 2, False)


@pytest.mark.parametrize(
    ("title", "roles", "expected"),
    [
        ("split", ["train", "train", "val", "test"], (12, 6, 6)),
        ("Phase", ["Training", " TRAIN", "dev", "Test "], (12, 6, 6)),
        ("set", ["train", "train", "train", "test"], (16, 2, 6)),
        ("is_valid", ["False", "False", "False", "True"], (18, 6, 0)),
        ("split", ["train", "train", "train", "spare"], (16, 2, 0)),
        ("vehicle", ["train", "bus", "car", "bus"], (22, 2, 0)),
    ],
)
def test_a_split_column_is_honoured(title, roles, expected):
    table = write_table(f"image,label,{title}", [(f"{at}.png", "ab"[at // 12], roles[at % 4]) for at in range(24)])
    assert tuple(parfocal.train(table, NO_TRAINING, dry_run=True).samples.values()) == expected


def test_a_split_column_without_training_rows_is_refused():
    rows = [(f"{at}.png", "ab"[at % 2], ["trn", "val", "test"][at % 3]) for at in range(6)]
    with pytest.raises(parfocal.BadInputError, match="says train in the column 'split'"):
        splits_of(write_table("image,label,split", rows))


def test_the_test_split_is_scored_once_at_the_end_and_chooses_nothing(photos, monkeypatch):
    shutil.copytree(photos / "train", "d/train")
    shutil.copytree(photos / "val", "d/test")
    settings = TINY_CNN | {"train.steps": 6}
    assert parfocal.train("d", settings | {"train.stop_at": 3}, output="with").test is None
    result, without = parfocal.train("d", settings, output="with", resume=True), parfocal.train("d/train", settings)
    assert result.test == pytest.approx(parfocal.eval("with", "d/test").metrics)
    assert (result.metrics, result.estimate, without.test) == (without.metrics, without.estimate, None)
    monkeypatch.setattr("parfocal.inference.final_scores.find_model", None)
    assert parfocal.train("with", ["train.stop_at=null"], resume=True).test == result.test


def test_a_test_split_without_labels_stops_nothing():
    write_scenes([*(f"d/train/{'ab'[at % 2]}/{at}.png" for at in range(8)), "d/test/0.png"])
    assert splits_of("d").test is None
    Path("d/test/unknown").mkdir()
    shutil.move("d/test/0.png", "d/test/unknown")
    assert splits_of("d").test is None
    rows = [(f"{at}.png", "ab"[at % 2], "train") for at in range(8)] + [("8.png", "", "test")]
    splits = splits_of(write_table("image,label,split", rows))
    assert (len(splits.train), splits.test) == (6, None)


def test_identities_that_were_trained_on_are_not_scored(messages):
    write_people(Path("d/train"), "abcd")
    write_people(Path("d/val"), "defg", seed=1)
    write_people(Path("d/test"), "hij")
    result = parfocal.train("d", TINY_FACES | {"train.steps": 0})
    assert (result.estimate.samples, parfocal.eval(result.run).samples) == (12, 12)
    assert result.estimate.low < 0.5  # three people, however alike their photos
    assert "verification_accuracy" in result.test
    assert "(d), so it is scored without them" in "".join(messages)
