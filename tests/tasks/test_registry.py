"""A package adds a whole task as the manual shows."""

import re
import sys
from pathlib import Path

import pytest

import parfocal
from parfocal import BadInputError
from parfocal.config.json_schema import recipe_json_schema
from parfocal.config.recipe import whole_schema
from parfocal.tasks import BUILT_IN, registered, task_spec

from support import OTHER_TASK, PROJECT, TINY_CNN


@pytest.fixture
def _installed(monkeypatch):
    page = (PROJECT / "docs/tasks.md").read_text()
    Path("site/meter-1.dist-info").mkdir(parents=True)
    Path("site/meter-1.dist-info/METADATA").write_text("Name: meter\nVersion: 1\n")
    entries = "[parfocal.tasks]\nbrightness = brightness:TASK\nbroken = nowhere:TASK\nclassify = brightness:TASK\n"
    Path("site/meter-1.dist-info/entry_points.txt").write_text(entries)
    Path("site/brightness.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend("site")
    for cached in (caches := (registered, task_spec, whole_schema)):
        cached.cache_clear()
    yield
    sys.modules.pop("brightness", None)
    for cached in caches:
        cached.cache_clear()


@pytest.mark.usefixtures("_installed")
def test_its_task_trains_resumes_evaluates_predicts_exports_and_aligns(photos, command):
    settings = (
        TINY_CNN | OTHER_TASK | {"task": "brightness", "brightness.power": 1.5, "train.steps": 30, "optimizer.lr": 0.02}
    )
    parfocal.train(photos, settings | {"train.stop_at": 2, "log.report": True}, output="run")
    result = parfocal.train("run", ["train.stop_at=null"], resume=True)
    assert 0 < result.estimate.low < result.estimate.value < result.estimate.high < 0.2
    assert "Mean error to expect on new images" in result.report.read_text()
    exported = parfocal.export("run").path
    assert parfocal.eval(exported, photos / "val").metrics == pytest.approx(result.metrics, rel=1e-3)
    assert float(command("predict", exported, photos / "val/red/0.jpg")[1].split()[1]) == pytest.approx(0.4, abs=0.2)
    assert parfocal.align(photos, settings, updates=1).aligned


@pytest.mark.usefixtures("_installed")
def test_a_broken_package_spoils_only_its_own_task(photos):
    with pytest.raises(BadInputError, match="task broken cannot be imported from nowhere:TASK"):
        parfocal.train(photos, ["task=broken"])
    with pytest.raises(BadInputError, match=r"unknown key 'brightness\.powr'.*'brightness\.power'"):
        parfocal.train(photos, ["task=brightness", "brightness.powr=1"])
    with pytest.raises(BadInputError, match=r"augment\.mixup has no effect.*task=classify"):
        parfocal.train(photos, ["task=brightness", "augment.mixup=1"])
    assert "brightness" in recipe_json_schema()["properties"]
    assert parfocal.train(photos, TINY_CNN, dry_run=True).classes == 3


def test_an_unknown_task_is_refused_with_the_nearest():
    with pytest.raises(BadInputError, match=r"task should be one of classify, regress.*Did you mean 'regress'"):
        parfocal.train("synthetic", ["task=regression"])


def test_only_the_registry_and_the_importers_name_a_task():
    source, quoted = PROJECT / "src/parfocal", re.compile(f"""["']({"|".join(BUILT_IN)})["']""")
    outside = [file for file in source.rglob("*.py") if file.relative_to(source).parts[0] not in ("tasks", "importers")]
    assert len(outside) > 100
    assert [file.name for file in outside if quoted.search(file.read_text())] == []
