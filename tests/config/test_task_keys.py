"""A key that the task never reads is refused, and what was stored with one goes on working."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import bundled_recipes, load_recipe
from parfocal.config.task_keys import OPTIONAL_KEYS, refuse_unread_keys
from parfocal.config.validation import all_keys

from support import PROJECT

STORED = PROJECT / "tests/stored_runs/1"


@pytest.mark.parametrize(
    ("task", "setting"),
    [
        ("classify", "dino.knn.k=3"),
        ("classify", "execution.centers.host=true"),
        ("recognize", "classify.label_smoothing=0"),
        ("recognize", "augment.mixup=0.2"),
        ("recognize", "augment.mix_partner=shuffled"),
        ("recognize", "evaluate.top_k=3"),
        ("dino", "augment.color_jitter.hue=0.1"),
        ("dino", "ema.warmup=false"),
        ("dino", "evaluate.samples=5"),
        ("dino", "model.new_head=false"),
    ],
)
def test_every_command_names_the_key_and_the_task(command, task, setting):
    for words in (["train"], ["train", "--resume"], ["check"], ["plan", "--devices", 1, "--memory", "1GB"]):
        code, _, errors = command(words[0], "synthetic", f"task={task}", setting, *words[1:])
        assert code == 2
        assert f"{setting.partition('=')[0]} has no effect, as the task is {task}" in " ".join(errors.split())
    assert not Path("runs").exists()


def test_a_trained_model_refuses_them_too():
    with pytest.raises(BadInputError, match=r"evaluate\.top_k has no effect, as the task is recognize"):
        parfocal.eval(STORED / "recognize", overrides=["evaluate.top_k=3"])


def test_the_table_names_real_keys():
    assert set(OPTIONAL_KEYS) <= set(all_keys())


def test_bundled_recipes_and_the_complete_recipes_of_a_release_set_none():
    copies = [shutil.copy(file, f"{file.parent.name}.yaml") for file in STORED.glob("*/recipe.yaml")]
    assert len(copies) == 4
    for one in [*bundled_recipes(), *copies]:
        refuse_unread_keys(load_recipe(one))


@pytest.mark.parametrize("source", ["run", "first.yaml"])
def test_a_run_that_was_stored_with_one_resumes(source):
    run = Path(shutil.copytree(STORED / "recognize", "run"))
    recipe, record = yaml.safe_load((run / "recipe.yaml").read_text()), json.loads((run / "run.json").read_text())
    for tree in (recipe, record["requested"]):
        tree["evaluate"]["top_k"] = [3]
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (run / "run.json").write_text(json.dumps(record))
    Path("first.yaml").write_text(yaml.safe_dump(record["requested"]))
    assert load_recipe(run).evaluate.top_k != (3,)  # so it can start a new run too
    stop = record["steps"] + 1
    assert parfocal.train(source, {"train.stop_at": stop}, output=run, resume=True).steps == stop
