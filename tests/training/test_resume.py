import gzip
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError
from parfocal.training.runs import inventory

from support import TINY_CNN, TINY_RESNET, as_arguments, assert_identical, last_state, logged, start_command, wait_until
from support.faults import timeless

RICH = TINY_RESNET | {
    "augment": {"crop": "resized", "policy": "randaugment", "erase": 0.5, "mixup": 0.5, "cutmix": 1.0},
    "augment.custom": {"name": "support.user_code:pause_at", "args": {"gate": "gate", "after": 16}},
    "train.norm_batch": 4,
    "ema": 0.9,
    "train.steps": 60,
    "evaluate.every": 20,
    "log.every": 2,
    "checkpoint.every": 3,
}
SHORT = TINY_CNN | {"train.steps": 6, "checkpoint.every": 2}


@pytest.fixture(scope="module")
def undisturbed(photos, tmp_path_factory):
    return parfocal.train(photos, RICH, output=tmp_path_factory.mktemp("undisturbed") / "run")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
def test_a_stopped_run_resumes_bit_for_bit_with_other_workers(photos, undisturbed, stop):
    Path("gate").touch()
    arguments = ["train", photos, *as_arguments(RICH), "data.workers=2", "-o", "run", "--resume"]
    arguments += [] if stop == signal.SIGKILL else ["checkpoint.every=0"]
    process = start_command(*arguments, start_new_session=True)
    try:
        wait_until(lambda: len(logged("run", "train")) >= 4 or process.poll() is not None)
        for resume, processes in ((True, 1), (False, 1), (True, 2)):
            with pytest.raises(BadInputError, match="Another process"):
                parfocal.train(photos, RICH | {"execution.processes": processes}, output="run", resume=resume)
        os.killpg(process.pid, stop)  # as a terminal or a scheduler does: the workers get it too
        _, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    saved = int(max(Path("run/checkpoints").glob("step-*")).name[5:])
    assert 0 < saved < 60
    if stop != signal.SIGKILL:
        assert (process.returncode, "Traceback" in errors) == (128 + stop, False)
        assert f"at step {saved}, and saved step {saved}" in errors
    Path("gate").unlink()
    resumed = parfocal.train(photos, RICH | {"data.workers": 0}, output="run", resume=True)
    assert_identical(last_state("run"), last_state(undisturbed.run))
    assert_identical(load_file("run/model.safetensors"), load_file(undisturbed.run / "model.safetensors"))
    assert (resumed.metrics, timeless("run")) == (undisturbed.metrics, timeless(undisturbed.run))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop", "lamb", "lars"])
def test_stop_at_changes_no_schedule_and_every_optimizer_resumes(photos, optimizer):
    settings = SHORT | {"optimizer.name": optimizer}
    whole = parfocal.train(photos, settings, output="whole")
    stopped = parfocal.train(photos, settings | {"train.stop_at": "50%"}, output="parts")
    assert (stopped.steps, stopped.status) == (3, "stopped")
    resumed = parfocal.train("parts", {"train.stop_at": None}, resume=True)
    assert_identical(last_state("parts"), last_state("whole"))
    assert (resumed.best_step, resumed.metrics) == (whole.best_step, whole.metrics)


def test_a_draw_that_keys_do_not_cover_still_resumes_exactly(photos):
    settings = SHORT | {"model.name": "support.user_code:NoisyWeights", "model.args": {}}
    parfocal.train(photos, settings, output="whole")
    parfocal.train(photos, settings | {"train.stop_at": 3}, output="parts")
    parfocal.train(photos, settings, output="parts", resume=True)
    assert_identical(last_state("parts"), last_state("whole"))


def test_resuming_decodes_no_skipped_image(photos, monkeypatch):
    settings = TINY_CNN | {"train.steps": 4, "data.val": 0, "data.workers": 0}
    parfocal.train(photos, settings | {"train.stop_at": 3})
    opened, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: (opened.append(path), original(path))[1])
    parfocal.train(photos, settings, resume=True)
    assert len(opened) == 1 + 8  # the first image's header tells whether they are small


def test_a_run_of_the_first_release_that_has_no_checkpoint_starts_over_with_its_own_groups(photos):
    settings = TINY_CNN | {"train.steps": 1, "train.batch_size": 64, "augment.mixup": 0.5}
    run = parfocal.train(photos, settings | {"train.norm_batch": 32}).run
    shutil.rmtree(run / "checkpoints")
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("masks: table", "masks: auto"))
    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished"', '"running"'))
    assert parfocal.train(photos, settings, resume=True).status == "finished"
    assert "norm_batch: 32" in (run / "recipe.yaml").read_text()


@pytest.mark.parametrize("stop_at", [None, 3])
def test_repeating_the_command_of_an_ended_run_changes_nothing(photos, stop_at):
    settings = SHORT | {"train.stop_at": stop_at}
    first = parfocal.train(photos, settings, resume=True)
    log, weights = timeless(first.run), load_file(first.run / "model.safetensors")
    assert (parfocal.train(photos, settings, resume=True), timeless(first.run)) == (first, log)
    assert_identical(load_file(first.run / "model.safetensors"), weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer.lr": 0.5}, "optimizer.lr was 0.001 and is now 0.5"),
        ({"seed": 1}, "seed was 0"),
        ({"data.size": "auto"}, "data.size was 16"),
        ({"model.args.drop_rate": 0.1}, "model.args"),
        ({"data.val": 0.3}, "data.train had 36 images and now has 24"),
        ({"train.steps": 5}, "train.steps gives 5 steps.*train.stop_at"),
    ],
)
def test_a_change_in_what_is_computed_is_refused_by_name(photos, change, message):
    folder = parfocal.train(photos, SHORT | {"train.stop_at": 2}).run
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(BadInputError, match=message):
        parfocal.train(photos, SHORT | change, resume=True)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_may_grow_and_its_data_and_starting_weights_may_go(run, photos, messages):
    shutil.copytree(photos, "here")
    shutil.copy(run.run / "model.safetensors", "start.safetensors")
    settings = SHORT | {"model.pretrained": "start.safetensors"}
    parfocal.train("here", settings, output="run")
    Path("here").rename("there")
    Path("start.safetensors").unlink()
    neutral = {
        "train.steps": 9,
        "optimizer.lr": 0.001,
        "checkpoint.keep": 5,
        "log.every": 1,
        "execution.micro_batch": 8,
    }
    assert parfocal.train("there", settings | neutral, output="run", resume=True).steps == 9
    assert any("schedules are stretched" in message for message in messages)
    Path("there/train/red/0.jpg").rename("there/train/red/renamed.jpg")
    with pytest.raises(BadInputError, match=r"1 image was added \(red/renamed.jpg\).* removed \(red/0.jpg\)"):
        parfocal.train("there", settings | neutral, output="run", resume=True)


def move(source, target):
    Path(target).parent.mkdir(exist_ok=True)
    Path(source).rename(target)


DATA_CHANGES = {
    r"1 image was added \(\S*red/new.jpg\)\. Put": lambda: shutil.copy("d/red/0.jpg", "d/red/new.jpg"),
    r"had 32 images and now has 31; in data.train, 1 image was removed \(\S*red/3.jpg\)\.": Path("d/red/3.jpg").unlink,
    r"1 image was relabelled \(\S*blue/0.jpg from 'red' to 'blue'\)\.": lambda: move("d/red/0.jpg", "d/blue/0.jpg"),
    r"class was added \('pink'\).*class was removed \('red'\).* 12 images were rel": lambda: move("d/red", "d/pink"),
}


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_change_in_the_data_is_described(photos, has_moved):
    shutil.copytree(photos / "train", "original")
    Path("original/blue/0.jpg").unlink()
    source = Path(shutil.copytree("original", "first" if has_moved else "d"))
    parfocal.train(source, SHORT | {"train.stop_at": 1}, output="run")
    for metadata, change in DATA_CHANGES.items():
        shutil.rmtree("d", ignore_errors=True)
        shutil.copytree("original", "d")
        change()
        with pytest.raises(BadInputError, match=metadata):
            parfocal.train("d", SHORT, output="run", resume=True)
    os.truncate("run/images.jsonl.gz", 60)
    with pytest.raises(BadInputError, match=r"the classes of data.train have changed \(pink, red\)"):
        parfocal.train("d", SHORT, output="run", resume=True)


def test_a_huge_set_is_described_by_its_class_sizes(photos, monkeypatch):
    monkeypatch.setattr(inventory, "_MOST_LISTED", 30)
    parfocal.train(shutil.copytree(photos, "d"), SHORT | {"train.stop_at": 1}, output="run")
    assert b"train/red" not in gzip.decompress(Path("run/images.jsonl.gz").read_bytes())
    move("d/train/red/0.jpg", "d/train/blue/moved.jpg")
    with pytest.raises(BadInputError, match=r"2 classes were resized \('blue' from 12 to 13, 'red' from 12 to 11\)"):
        parfocal.train("d", SHORT, output="run", resume=True)


def test_a_finished_run_without_checkpoints_is_not_started_over(run):
    shutil.copytree(run.run, "copy", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(BadInputError, match="starting over would overwrite"):
        parfocal.train("copy", resume=True)


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-00000040/state.json"])
def test_a_later_format_is_refused(run, file):
    path = Path(shutil.copytree(run.run, "copy"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(BadInputError, match="Upgrade Parfocal"):
        parfocal.train("copy", resume=True)


def test_a_model_without_a_checkpoint_gives_way_only_to_the_same_run(photos):
    settings = TINY_CNN | {"train.steps": 2}
    parfocal.train(photos, settings, output="run")
    shutil.rmtree("run/checkpoints")
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace('"finished"', '"running"'))
    model = Path("run/model.safetensors").read_bytes()
    for source, change, named in ((photos, {"seed": 1}, "seed"), (photos / "val", {}, "the data")):
        with pytest.raises(BadInputError, match=named):
            parfocal.train(source, settings | change, output="run", resume=True)
        assert Path("run/model.safetensors").read_bytes() == model
    assert parfocal.train(photos, settings | {"data.workers": 0}, output="run", resume=True).steps == 2


def test_a_resume_keeps_its_length_and_finds_its_folder(photos):
    parfocal.train(photos, TINY_CNN | {"train.steps": 4, "train.stop_at": 1, "data.val": 0}, output="run")
    assert parfocal.train("run/recipe.yaml", ["train.stop_at=2"], resume=True).run == Path("run")
    assert parfocal.train(photos, TINY_CNN | {"data.val": 0}, output="run", resume=True).steps == 4
