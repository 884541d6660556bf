"""Kills, full disks, damaged files and dead workers."""

import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import parfocal
from parfocal import BadInputError, RunFailedError
from parfocal.config.loader import load_recipe
from parfocal.data.loader import Loader
from parfocal.distributed.launcher import launch
from parfocal.training.job import TrainingJob
from parfocal.training.runs.folder import RunFolder

from support import TINY_CNN, TINY_FACES, assert_identical, last_state, logged, wait_until
from support.faults import Fault, board_points, timeless, train_as_last_rank_meets, train_with

BUSY = TINY_CNN | {
    "data.synthetic": {"samples": 40, "classes": 4},
    "data.workers": 0,
    "augment.mixup": 0.5,
    "optimizer.lr": 0.02,
    "schedule": [
        {"kind": "constant", "end": 8},
        {"kind": "constant", "begin": 8, "start_value": 50},
    ],  # spoils the last weights
    "ema": 0.5,
    "train.steps": 10,
    "evaluate.every": 2,
    "checkpoint.every": 3,
    "log.every": 2,
    "log.tensorboard": True,
}
FACES = TINY_FACES | {"data.synthetic.samples": 64, "data.val": 0, "train.steps": 4, "checkpoint.every": 2}
FACES |= {"train.norm_batch": 4, "data.workers": 0}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed") / "run"
    return folder, train_with(None, "synthetic", BUSY, folder)


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    return parfocal.train("synthetic", FACES, output=tmp_path_factory.mktemp("faces") / "run").run


def resume(settings=BUSY):
    return parfocal.train("synthetic", settings, output="run", resume=True)


def assert_same_run(run, expected):
    assert_identical(last_state(run), last_state(expected))
    assert Path(run, "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    records = [json.loads(Path(folder, "run.json").read_text()) for folder in (run, expected)]
    assert (records[0]["status"], records[0]["model"]) == ("finished", records[1]["model"])
    assert timeless(run) == timeless(expected)
    assert board_points(run) == board_points(expected)


def checkpoints_of(run):
    return sorted(path.name for path in Path(run).glob("checkpoints/*"))


def flip_a_bit(path, place=-1):
    with path.open("r+b") as file:  # in place, as the disk would
        content = bytearray(file.read())
        content[place] ^= 1
        file.seek(0)
        file.write(content)


def test_the_undisturbed_run_has_something_to_lose(undisturbed):
    folder, ending = undisturbed
    assert (ending.code, ending.error) == (0, None)
    assert ending.changed.count(".model.partial.safetensors") > 4
    assert json.loads((folder / "run.json").read_text())["model"]["step"] < 10
    assert [step for step, tag, _ in board_points(folder) if tag == "train/loss"] == [1, 2, 4, 6, 8, 10]


@pytest.mark.slow
def test_killed_at_twenty_moments_a_run_always_ends_the_same(undisturbed):
    expected, whole = undisturbed
    draw, faults = random.Random(8), []
    places = {r"^checkpoints/\.partial": 6, r"^checkpoints/(step|\.removed)": 1, r"^\.model": 3, r"^\.run": 2}
    for pattern, times in (places | {"^metrics|^tensorboard": 2}).items():
        chances = sum(bool(re.search(pattern, path)) for path in whole.changed)
        faults += [Fault("kill", pattern, count) for count in draw.sample(range(1, chances + 1), times)]
    # These come between any two instructions.
    faults += [Fault("kill", count=draw.randint(1, len(whole.changed)), delay=draw.uniform(0, 0.02)) for _ in range(6)]
    for number, fault in enumerate(faults):
        assert train_with(fault, "synthetic", BUSY, "run").code == -signal.SIGKILL, fault
        if number % 4 == 0:  # and again, while it recovers
            train_with(Fault("kill", count=draw.randint(1, 25)), "synthetic", BUSY, "run")
        resume()
        assert_same_run("run", expected)
        assert checkpoints_of("run") == checkpoints_of(expected), fault
        shutil.rmtree("run")


@pytest.mark.parametrize("kind", ["full", "read-only"])
def test_whichever_file_cannot_be_written_the_run_says_so_and_loses_nothing(undisturbed, kind):
    resume(BUSY | {"train.stop_at": 2})
    files = [r"\.recipe", r"\.run", r"\.metrics", "^metrics", "/.events", "/events", r"\.model"]
    files += ["partial/tensors/", "partial/run.json", "partial/model", "partial/.state"]
    for pattern in files:
        error = train_with(Fault(kind, pattern), "synthetic", BUSY, "run").error
        cause = "File too large" if kind == "full" else "Read-only file system"
        assert re.match(f"Cannot write .*/run.*: {cause}. The checkpoint of step 2 is kept. .*--resume", error), error
        assert [name for name in checkpoints_of("run") if name != ".partial" or kind == "full"] == ["step-00000002"]
    resume()
    assert_same_run("run", undisturbed[0])


@pytest.mark.parametrize("fault", [Fault("read-only"), Fault("full", "run"), Fault("full", "images")], ids=str)
def test_a_run_that_could_not_begin_begins_later(undisturbed, fault):
    assert train_with(fault, "synthetic", BUSY, "run").error.startswith("Cannot write")
    resume()
    assert_same_run("run", undisturbed[0])


def test_a_failed_save_is_noticed_before_the_next_one(monkeypatch):
    settings = BUSY | {"train.steps": 1000, "checkpoint.every": 0, "evaluate.every": 0, "quantization": "portable"}
    settings |= {"quantization.calibration.samples": 8}  # calibration is saved at once, as step 0
    monkeypatch.setattr("safetensors.torch.save", mock.Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(RunFailedError, match=r"Cannot write a checkpoint.*No space left"):
        resume(settings)
    assert json.loads(Path("run/run.json").read_text())["steps"] < 1000


def test_the_rank_that_cannot_write_its_centres_gives_the_cause(faces):
    shutil.copytree(faces, "run", ignore=shutil.ignore_patterns("step-00000004"))
    job = TrainingJob(load_recipe("synthetic", FACES), RunFolder(Path("run").absolute()), True, False)
    with pytest.raises(RunFailedError, match=r"Cannot write a checkpoint.*File too large.*step 2 is kept"):
        launch(partial(train_as_last_rank_meets, Fault("full", "centers"), job), 2, "cpu")
    assert checkpoints_of("run") == ["step-00000002"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors/*", flip_a_bit),
        ("tensors/*", Path.unlink),
        ("centers/*", flip_a_bit),
        ("centers/*", lambda path: os.truncate(path, 100)),
        ("model.safetensors", flip_a_bit),
        ("state.json", lambda path: path.write_bytes(b"\0" * 100)),
        ("state.json", lambda path: flip_a_bit(path, path.read_text().index('"optimizer_steps": 4') + 19)),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(faces, name, damage, messages):
    shutil.copytree(faces, "run")
    damage(next(Path("run/checkpoints/step-00000004").glob(name)))
    resume(FACES)
    assert any(re.search("step-00000004 is damaged.*Going back to step 2", message) for message in messages)
    assert_same_run("run", faces)
    (centres,) = (path.relative_to(faces) for path in faces.glob("checkpoints/step-00000004/centers/*"))
    assert_identical(load_file("run" / centres), load_file(faces / centres))


def test_a_damaged_checkpoint_does_not_push_out_the_last_good_one(undisturbed):
    shutil.copytree(undisturbed[0], "run")
    Path("run/checkpoints/step-00000010/state.json").unlink()
    resume(BUSY | {"checkpoint.keep": 1, "train.stop_at": 9})
    assert checkpoints_of("run") == ["damaged-step-00000010", "step-00000009"]


def test_nothing_is_touched_when_every_checkpoint_is_damaged(faces):
    for file in Path(shutil.copytree(faces, "run")).glob("checkpoints/*/centers/*"):
        flip_a_bit(file)
    with pytest.raises(BadInputError, match=r"Every checkpoint .* the checksum of centers/"):
        resume(FACES)
    assert (checkpoints_of("run"), timeless("run")) == (checkpoints_of(faces), timeless(faces))


def test_a_model_that_is_overwritten_in_place_comes_back(undisturbed):
    resume()
    Path("run/model.safetensors").write_bytes(b"another model")
    resume()
    assert_same_run("run", undisturbed[0])


@pytest.mark.parametrize(
    ("name", "damage"), [("run.json", Path.unlink), ("run.json", None), ("recipe.yaml", Path.unlink)]
)
def test_the_record_and_the_recipe_have_spares(undisturbed, name, damage):
    file = Path(shutil.copytree(undisturbed[0], "run"), name)
    damage(file) if damage else os.truncate(file, 50)
    with pytest.raises(BadInputError, match="in its place") as refusal:
        resume()
    shutil.copy(re.search(r"copy (\S+)", str(refusal.value))[1], file)
    resume()
    assert_same_run("run", undisturbed[0])


def test_damaged_logs_keep_what_can_be_read(undisturbed, messages):
    shutil.copytree(undisturbed[0], "run")
    log, (events,) = Path("run/metrics.jsonl"), Path("run/tensorboard").iterdir()
    log.write_bytes(b"\xff\0\n5\n" + log.read_bytes() + b'{"kind": "tra')
    os.truncate(events, events.stat().st_size - 20)
    resume()
    assert_same_run("run", undisturbed[0])
    assert [message[:6] for message in messages if "is left out" in message] == ["Line 1", "Line 2"]
    now, before = (EventAccumulator(f"{run}/tensorboard").Reload() for run in ("run", undisturbed[0]))
    assert now.Scalars("train/loss") == before.Scalars("train/loss")  # with their times


def test_a_second_thread_is_refused_and_does_not_free_the_folder(undisturbed):
    with RunFolder(Path(shutil.copytree(undisturbed[0], "run"))).locked(), ThreadPoolExecutor(1) as thread:
        with pytest.raises(BadInputError, match="Another thread is training"):
            thread.submit(resume).result()
        assert train_with(None, "synthetic", BUSY, "run").error.startswith("Another process is training")


def with_worker_that(how, **when):
    return {"data.workers": 2, "augment.custom": {"name": "support.faults:end_worker", "args": {"how": how} | when}}


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("killed", "was killed by SIGKILL, perhaps for lack of memory"),
        ("exits", "ended with exit code 3"),
        ("leaves quietly", "ended with exit code 0"),
        ("calls exit", "failed with SystemExit"),
        ("out of memory", "MemoryError"),
        ("out of shared memory", "cannot hand over its images.*/dev/shm"),
    ],
)
def test_a_failing_worker_ends_the_run_with_its_cause(how, cause):
    ending = train_with(None, "synthetic", BUSY | with_worker_that(how, after=24) | {"evaluate.every": 0}, "run")
    assert re.search(cause, ending.error)
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"
    assert logged("run", "train")


class Numbered:
    def __getitem__(self, number):
        return number


def test_a_workers_death_is_raised_at_the_next_batch_and_nowhere_else():
    others, batches = set(multiprocessing.active_children()), Loader(2).load(Numbered(), range(100))
    assert next(batches) == 0
    workers = set(multiprocessing.active_children()) - others
    next(iter(workers)).kill()
    time.sleep(0.3)  # as if in the middle of a save
    with pytest.raises(RunFailedError, match="SIGKILL"):
        next(batches)
    wait_until(lambda: not any(worker.is_alive() for worker in workers), seconds=10)


def test_a_dead_worker_of_one_rank_ends_them_all():
    settings = BUSY | with_worker_that("killed", after=16, rank=1) | {"execution.processes": 2, "train.norm_batch": 4}
    with pytest.raises(RunFailedError, match="A loader worker was killed by SIGKILL"):
        resume(settings)
