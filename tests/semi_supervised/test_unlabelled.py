"""`data.unlabelled`, from the command to the model. The teachers here are tiny, and learn tints from scratch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.task_data import task_data
from parfocal.data.splits.unlabelled import Screening, open_unlabelled
from parfocal.semi_supervised import teacher_pass
from parfocal.training.runs.pseudo_labels import PseudoLabels

from support import (
    COLOURS,
    TINY_CNN,
    TINY_VIT,
    as_arguments,
    assert_identical,
    child_environment,
    last_state,
    worst_error,
    write_photos,
)
from support.ranks import Align, on_ranks

TEACHER = {
    "model": {"name": "cnn_mini", "args": {"widths": [8, 8, 16]}},
    "data": {"size": 24},
    "train": {"steps": 30, "batch_size": 8},
    "optimizer": {"lr": 0.02},
    "evaluate": {"every": 0},
}
PLAIN = {"augment.crop": "center", "augment.flip": 0, "data.workers": 0, "optimizer.lr": 0.02}
ONLY_STUDENT = {"unlabelled.compare": False}


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    """Each file's name starts with the class that it would have."""
    root = tmp_path_factory.mktemp("more")
    for file in write_photos(tmp_path_factory.mktemp("sorted"), per_class=20, seed=2).glob("*/*"):
        shutil.copy(file, root / f"{file.parent.name}-{file.name}")
    return root


@pytest.fixture
def taught(more):
    return TINY_CNN | PLAIN | {"data.unlabelled": str(more), "unlabelled.teacher": TEACHER, "train.steps": 6}


@pytest.fixture(autouse=True)
def _untimed(request, monkeypatch):
    if "timed" not in request.node.name:  # each export takes seconds
        monkeypatch.setattr("parfocal.semi_supervised.comparison._costs", lambda _: (1.0, 1.0))


def pseudo_labels(run, folder):
    found, names = PseudoLabels.read(Path(run, "pseudo_labels.npz")), sorted(one.name for one in Path(folder).iterdir())
    return {names[index]: target for index, target in zip(found.indices, found.targets, strict=True)}


def screened(data, settings):
    recipe = load_recipe(data, settings | {"data.unlabelled": "more"})
    recipe = recipe.changed(data=locate_splits(recipe))
    splits = task_data(recipe).open()
    images = open_unlabelled(recipe.data, splits.train, (16, 16))
    flags = Screening.of(images, splits, recipe.data.group).is_scored
    return sorted(Path(images.name(index)).name for index in np.flatnonzero(flags))


def test_the_three_models_are_scored_timed_and_reported(photos, more, taught, command):
    shutil.copytree(photos, "data")
    write_photos(Path("data/test"), per_class=4, seed=3)
    settings = taught | {"train.steps": 30, "log.report": True}
    code, output, _ = command("train", "data", *as_arguments(settings), "-o", "run", "--json")
    result = json.loads(output)
    teacher, student, alone = result["teaching"]["models"]
    assert (code, teacher["role"], student["role"], alone["role"]) == (0, "teacher", "student", "student alone")
    for one in (teacher, student, alone):
        run = Path("run", one["model"]).parent
        assert one["test"] == parfocal.eval(run, "data/test").metrics["top1"] > 0.9
        assert one["milliseconds"] > 0 < one["megabytes"]
    assert (teacher["size"], student["size"]) == ([24, 24], [16, 16])

    scores = parfocal.predict("run/teacher", more, top=3).predictions
    labels = pseudo_labels("run", more)
    assert len(labels) == result["teaching"]["taught"] > 50
    for one in (one for one in scores if Path(one.path).name in labels):
        np.testing.assert_allclose(labels[Path(one.path).name], [one.top[name] for name in COLOURS], atol=1e-4)
    page, suggested = Path("run/report.html").read_text(), result["teaching"]["label_next"]
    assert "Student alone" in page
    assert Path(suggested[0]).name in page
    assert len(set(suggested)) == 50


def test_the_student_learns_the_teachers_answers(photos, run, more, taught):
    """Its own three images say the opposite."""
    for name, wrong in zip(COLOURS, ["green", "red", "blue"], strict=True):
        Path("few", wrong).mkdir(parents=True)
        shutil.copy(photos / "train" / name / "0.jpg", Path("few", wrong))
    teacher = {"model": {"pretrained": str(run.run)}, "evaluate": {"calibrate": False}}
    settings = taught | ONLY_STUDENT | {"unlabelled.teacher": teacher, "train.steps": 40, "data.val": 0}
    assert parfocal.eval(parfocal.train("few", settings).run, photos / "val").metrics["top1"] > 0.9


def test_a_run_resumes_and_repeats_exactly_and_asks_its_teacher_once(photos, taught, monkeypatch):
    settings = taught | {"augment.mixup": 0.5, "data.cache": True}
    whole = parfocal.train(photos, settings, output="whole").run
    parfocal.train(photos, settings | {"train.stop_at": 3}, output="parts")
    parfocal.train(whole / "recipe.yaml", output="again")
    shutil.rmtree("parts/teacher")
    monkeypatch.setattr(teacher_pass.TeacherPass, "__call__", None)
    for _ in range(2):
        resumed = parfocal.train(photos, settings, output="parts", resume=True)
    assert [one.role for one in resumed.teaching.models] == ["teacher", "student", "student alone"]
    for run in ("parts", "again"):
        assert_identical(last_state(run), last_state(whole))


def test_a_run_that_stopped_before_the_student_began_keeps_what_it_has(photos, more, taught, monkeypatch):
    shutil.copytree(more, "more")
    settings = taught | ONLY_STUDENT | {"data.unlabelled": "more"}
    with monkeypatch.context() as patch:
        patch.setattr("parfocal.api.train.run_within_memory", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            parfocal.train(photos, settings, output="run")
    with pytest.raises(BadInputError, match="already holds a run"):
        parfocal.train(photos, settings, output="run")
    monkeypatch.setattr(teacher_pass.TeacherPass, "__call__", None)
    assert parfocal.train(photos, settings, output="run", resume=True).status == "finished"

    Path("more/red-0.jpg").unlink()
    with pytest.raises(BadInputError, match=r"data\.unlabelled had 60 images and now has 59"):
        parfocal.train(photos, settings, output="run", resume=True)
    with pytest.raises(BadInputError, match=r"cannot add or remove data\.unlabelled"):
        parfocal.train(photos, settings | {"data.unlabelled": None}, output="run", resume=True)
    Path("run/pseudo_labels.npz").write_bytes(b"PK")
    with pytest.raises(BadInputError, match="needs its teacher's labels"):
        parfocal.train(photos, settings, output="run", resume=True)


@pytest.mark.parametrize("group", ["auto", False])
def test_images_that_are_scored_repeated_or_unreadable_are_left_out(photos, more, taught, group):
    shutil.copytree(photos / "train", "data/train")
    write_photos(Path("data/test"), per_class=2, seed=3)
    shutil.copytree(more, "more")
    for file in Path("data").glob("*/*/*"):
        shutil.copy(file, f"more/{'-'.join(file.parts[1:])}")
    shutil.copy("more/red-1.jpg", "more/twice.jpg")
    Path("more/broken.jpg").write_bytes(b"\xff\xd8 no photo")
    result = parfocal.train("data", taught | ONLY_STUDENT | {"data.unlabelled": "more", "data.group": group})
    record = json.loads((result.run / "run.json").read_text())["data"]
    left_out, scored = result.teaching.left_out, record["data.val.val"]["samples"] + 6
    assert left_out["among the validation or test images"] == scored > 6
    assert (left_out["copies of other images"], left_out["unreadable"]) == (42 - scored + 1, 1)
    assert not any(name.startswith(("train", "test")) for name in pseudo_labels(result.run, "more"))


def test_images_of_a_scored_patient_are_left_out(more, taught):
    for split, patients in (("train", range(6)), ("val", range(6, 8))):
        for file in write_photos(Path("data", split), per_class=len(patients), seed=len(split)).glob("*/*"):
            file.rename(file.with_stem(f"patient{patients[int(file.stem)]}"))
    shutil.copytree(more, "more")
    Path("more/red-0.jpg").rename("more/patient7_later.jpg")
    result = parfocal.train("data", taught | ONLY_STUDENT | {"data.unlabelled": "more"})
    assert result.teaching.left_out["among the validation or test images"] == 1
    assert "patient7_later.jpg" not in pseudo_labels(result.run, "more")


@pytest.mark.parametrize("group", ["auto", "folder"])
def test_images_in_the_folder_of_a_scored_group_are_left_out(more, group):
    for split, first in (("train", 0), ("val", 8)):
        for file in list(write_photos(Path("data", split), per_class=8, seed=len(split)).glob("*/*")):
            (file.parent / f"P{first + int(file.stem) // 2}").mkdir(exist_ok=True)
            file.rename(file.parent / f"P{first + int(file.stem) // 2}" / file.name)
    for number, folder in enumerate(["P1", "P9", "red/P8", "other/P77"]):
        Path("more", folder).mkdir(parents=True)
        shutil.copy(more / f"red-{number}.jpg", Path("more", folder))
    assert screened("data", {"data.group": group}) == ["red-1.jpg", "red-2.jpg"]


def test_the_other_frames_of_a_scored_burst_are_left_out():
    def shots(seed, count):
        coarse = np.random.RandomState(seed).randint(256, size=(14, 14, 3), dtype=np.uint8)
        scene = Image.fromarray(coarse).resize((140, 140), Image.Resampling.BICUBIC)
        return [scene.crop((at, at // 2, at + 128, at // 2 + 128)) for at in range(0, 2 * count, 2)]

    for seed in range(24):
        (folder := Path("data", "val" if seed < 4 else "train", "ab"[seed % 2])).mkdir(parents=True, exist_ok=True)
        shots(seed, 1)[0].save(folder / f"{seed}.png")
    Path("more").mkdir()
    for name, seed in (("burst", 0), ("other", 99)):
        for number, shot in enumerate(shots(seed, 6)[1:]):
            shot.save(f"more/{name}{number}.png")
    assert screened("data", {}) == [f"burst{number}.png" for number in range(5)]


def test_a_table_of_unlabelled_images_may_need_the_image_column_or_lack_it(photos, more):
    rows = [f"{file},{file.parent.name}" for file in photos.glob("train/*/*")]
    Path("labels.csv").write_text("\n".join(["photo,label", *rows]))
    Path("two.csv").write_text("photo,mask\n" + "".join(f"{more}/red-{n}.jpg,{more}/blue-{n}.jpg\n" for n in range(7)))
    Path("list.txt").write_text("".join(f"{more}/red-{n}.jpg\n" for n in range(7)))
    for source in ("two.csv", "list.txt"):
        settings = TINY_CNN | {"data.unlabelled": source, "data.table.image_column": "photo"}
        assert parfocal.train("labels.csv", settings, dry_run=True).samples["unlabelled"] == 7


def test_images_that_change_while_they_are_labelled_are_not_trained_on(photos, more, taught, monkeypatch):
    shutil.copytree(more, "more")
    settings = taught | ONLY_STUDENT | {"data.unlabelled": "more"}
    with monkeypatch.context() as patch:
        patch.setattr("parfocal.semi_supervised.comparison._costs", lambda _: (Path("more/red-0.jpg").unlink(), None))
        with pytest.raises(BadInputError, match="have changed since the teacher labelled them"):
            parfocal.train(photos, settings, output="run")
    with pytest.raises(BadInputError, match="Repeat its first command"):
        parfocal.train("run", resume=True)
    taught_on = parfocal.train(photos, settings, output="run", resume=True).teaching.taught
    write_photos(Path("now labelled"), per_class=20, seed=2)
    assert parfocal.eval("run", "now labelled").samples == 60 - taught_on < 10


def test_images_unlike_the_labelled_ones_are_left_out_even_if_all_are(photos, taught):
    Path("stripes").mkdir()
    for number in range(8):
        Image.fromarray(np.tile(np.uint8([[0], [255]]).repeat(number + 2, 0), (6, 30))).save(f"stripes/{number}.png")
    settings = taught | ONLY_STUDENT | {"data.unlabelled": "stripes"}
    known = list(pseudo_labels(parfocal.train(photos, settings, output="some").run, "stripes"))
    assert known == [Path(one.path).name for one in parfocal.predict("some/teacher", "stripes") if not one.unknown]
    for name in known:
        Path("stripes", name).unlink()
    result = parfocal.train(photos, settings | {"log.report": True}, output="none")
    assert (result.teaching.taught, result.teaching.left_out) == (0, {"unlike any labelled image": 8 - len(known)})
    assert Path(result.teaching.unknown[0]).name in result.report.read_text()
    own = parfocal.train(photos, TINY_CNN | PLAIN | {"train.steps": 6}, output="own")
    assert_identical(last_state(result.run), last_state(own.run))


def test_a_student_that_a_bad_teacher_has_spoilt_makes_way_for_the_student_alone(photos, taught, monkeypatch):
    monkeypatch.setattr(
        "parfocal.tasks.classify.teacher.ClassifyTeacher.labels", lambda _, one: one.roll(1, 1).softmax(1)
    )
    for _ in range(2):
        result = parfocal.train(photos, taught | {"train.steps": 40, "log.report": True}, output="run", resume=True)
        assert (result.weights, result.teaching.models[1].model) == ("untaught", "")
        assert result.teaching.models[1].estimate.value < 0.7 < result.estimate.value
        assert parfocal.eval("run").metrics == result.metrics == parfocal.eval("run/alone").metrics
    shutil.rmtree("run/alone")
    with pytest.raises(BadInputError, match="would replace it with a worse one"):
        parfocal.train("run", resume=True)


def test_a_small_hold_out_leaves_the_estimate_to_the_teacher_and_unseen_images(photos, taught):
    write_photos(Path("many"), per_class=55, seed=4)
    result = parfocal.train(photos / "train", taught | ONLY_STUDENT | {"data.unlabelled": "many", "train.steps": 1})
    found, teachers = PseudoLabels.read(result.run / "pseudo_labels.npz"), result.teaching.models[0].estimate
    files = np.array(sorted(Path("many").glob("*/*")))[found.indices[: found.held_out]]
    answers = [list(COLOURS).index(one.label) for one in parfocal.predict(result.run, list(files)).predictions]
    lost = np.mean([own.max() - own[answer] for own, answer in zip(found.targets, answers, strict=False)])
    assert (len(files) >= 15, lost > 0.2) == (True, True)
    assert result.estimate.value == pytest.approx(teachers.value - lost, abs=1e-5)
    assert result.teaching.taught == len(found.indices) - len(files)


def test_no_model_is_scored_on_what_the_students_starting_weights_have_seen(photos, run, taught):
    shutil.copytree(photos / "train", "data")
    shutil.copytree(
        write_photos(Path("new"), per_class=14, seed=5),
        "data",
        dirs_exist_ok=True,
        copy_function=lambda one, other: shutil.copy(one, Path(other).with_stem(f"new{Path(other).stem}")),
    )
    result = parfocal.train("data", taught | {"model.pretrained": str(run.run), "data.val": 0.3})
    own, *others = (
        json.loads((result.run / part / "run.json").read_text())["data"] for part in ("", "teacher", "alone")
    )
    assert others == [{key: one for key, one in own.items() if key != "data.unlabelled"}] * 2


def test_several_labels_and_several_values(taught):
    random, rows = np.random.RandomState(0), ["image,labels,red,blue"]
    Path("more").mkdir()
    for number, (red, blue) in enumerate(tints := random.rand(100, 2)):
        pixels = random.normal((40 + 170 * red, 128, 40 + 170 * blue), 15, (16, 16, 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(f"more/{number:03}.png" if number < 40 else f"{number}.png")
        rows += [f"{number}.png,any{';red' * int(red > 0.5)}{';blue' * int(blue > 0.5)},{red * 900:.1f},{blue:.3f}"] * (
            number >= 40
        )
    Path("table.csv").write_text("\n".join(rows))
    settings = (
        taught | ONLY_STUDENT | {"data.unlabelled": "more", "unlabelled.teacher.train.steps": 80, "train.steps": 60}
    )

    flags = parfocal.train("table.csv", settings | {"data.table.label_column": "labels"}, output="flags")
    labels = pseudo_labels("flags", "more")
    right = [(own[[2, 1]] > 0.5) == (tints[int(name[:3])] > 0.5) for name, own in labels.items()]
    assert (np.mean(right) > 0.85, flags.metrics["map"] > 0.9) == (True, True)

    values = {"task": "regress", "data.table.label_column": ["red", "blue"]}
    assert parfocal.train("table.csv", settings | values, output="values").metrics["r2"] > 0.6
    errors = [own / (900, 1) - tints[int(name[:3])] for name, own in pseudo_labels("values", "more").items()]
    assert np.abs(errors).mean() < 0.1


def test_one_command_gives_a_timed_int8_file(photos, taught):
    settings = {"quantization.calibration.samples": 8, "export.formats": "onnx", "train.steps": 40}
    result = parfocal.train(photos, taught | ONLY_STUDENT | settings)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(result.exports[0].path).graph.node}
    assert parfocal.eval(result.exports[0].path, photos / "val").metrics["top1"] > 0.9
    assert result.teaching.models[1].milliseconds > 0


def test_each_fold_has_a_teacher_that_has_not_seen_it(photos, taught):
    result = parfocal.train(
        photos / "train", taught | ONLY_STUDENT | {"evaluate.folds": 2, "data.unlabelled": str(photos)}
    )
    own, teachers = (json.loads((result.run / "folds/1" / part / "run.json").read_text()) for part in ("", "teacher"))
    assert own["data"]["data.train"] == teachers["data"]["data.train"]
    about = PseudoLabels.read(result.run / "folds/1/pseudo_labels.npz").about.record
    assert about.left_out["among the validation or test images"] == own["data"]["data.test"]["samples"]
    student = result.teaching.models[1]
    assert (student.estimate, result.estimate.samples) == (result.estimate, 36)


@pytest.mark.slow
def test_it_aligns_on_every_layout(more):
    settings = TINY_VIT | {"data.unlabelled": str(more), "augment.mixup": 0.8, "train.norm_batch": 4}
    layouts = {
        "replicas": {"execution.micro_batch": 2},
        "stages": {"execution.pipeline": 2, "execution.micro_batch": 2},
        "shards": {"execution.shard": True},
    }
    results = on_ranks(2, {name: Align(settings | layout) for name, layout in layouts.items()})
    assert {name: result.aligned for name, result in results.items()} == dict.fromkeys(layouts, True)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_three_stages_learn_what_one_process_does(photos, taught, launcher):
    settings = taught | TINY_VIT | {"optimizer": {"name": "sgd"}, "unlabelled.teacher.train.steps": 4}
    one = parfocal.train(photos, settings, output="one")
    settings |= {"execution.pipeline": 3}
    if launcher == "own":
        parfocal.train(photos, settings | {"execution.processes": 3}, output="three")
    else:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
        command = [
            sys.executable,
            "-m",
            *torchrun,
            "-m",
            "parfocal",
            "train",
            photos,
            *as_arguments(settings),
            "-o",
            "three",
        ]
        done = subprocess.run(
            command, env=child_environment() | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=400
        )
        assert (done.returncode, done.stdout.count("Student alone")) == (0, 1), done.stderr
    assert worst_error(last_state("three"), last_state(one.run)) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.unlabelled": "nowhere"}, r"data\.unlabelled: .*nowhere does not exist"),
        ({"data.unlabelled": "empty"}, r"data\.unlabelled: .*holds no images"),
        ({"data.unlabelled": "data/red"}, "would be the class 'red'"),
        ({"data.unlabelled": None}, r"unlabelled\.teacher has no effect without data\.unlabelled"),
        ({"unlabelled.teacher.data.val": 0.5}, r"cannot set data\.val"),
        ({"unlabelled.teacher.modle": {}}, r"In unlabelled\.teacher: .*model"),
        ({"task": "dino", "evaluate.calibrate": "auto", "augment": {}}, r"data\.unlabelled has no effect"),
        ({"model.name": "resnet_18"}, "is unknown"),
    ],
)
def test_bad_input_is_refused_before_any_work(photos, taught, settings, message):
    shutil.copytree(photos / "train", "data")
    Path("empty").mkdir()
    with pytest.raises(BadInputError, match=message):
        parfocal.train("data", taught | settings, output="run")
    assert not Path("run").exists()


def test_code_that_a_stored_teacher_names_needs_trust(run):
    shutil.copytree(run.run, "run")
    recipe = Path("run/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("teacher: {}", "teacher: {model: {name: 'os:getcwd'}}"))
    with pytest.raises(BadInputError, match=r"unlabelled\.teacher\.model\.name: os:getcwd"):
        load_recipe("run")
