import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import parfocal
from parfocal.config.loader import BUNDLED, load_recipe
from parfocal.core import progress

from support import TINY_CNN, as_arguments, run_command, start_command


def test_help_and_import_load_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "parfocal", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "timm", "pydantic", "PIL"})
    assert all(name in result.stdout for name in ("demo", "train", "eval", "predict", "embed", "export"))


@pytest.mark.slow
def test_the_demo_is_small_offline_and_accurate():
    assert sum(path.stat().st_size for path in (BUNDLED / "fashion").iterdir()) <= 3_000_000
    result = run_command("demo", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["run"], report["skipped"]) == (0, "runs/demo", [])
    assert min(report["metrics"]["top1"], report["quantization"]["quantized"]["top1"]) >= 0.85
    assert report["alignment"]["aligned"]
    assert 'id="quantization"' in Path(report["report"]).read_text()
    assert (
        parfocal.predict(report["export"]["path"], report["sample"]).predictions[0].label
        in (BUNDLED / "fashion/classes.txt").read_text()
    )


def test_a_second_demo_takes_a_new_folder_and_says_what_to_try(command):
    Path("runs/demo").mkdir(parents=True)
    code, output, _ = command("demo", "train.steps=1", "model.args.widths=[4, 4]", "data.size=8", "data.group=false")
    assert code == 0
    assert "parfocal predict runs/demo-2/model.onnx runs/demo-2/sample.png" in output


def test_json_output_has_the_promised_keys(command, photos):
    shutil.copy(photos / "val/red/0.jpg", "size=large.jpg")
    train = ["train", photos, *as_arguments(TINY_CNN), "train.steps=2", "-o", "run"]
    promised = [
        ([*train, "--dry-run"], {"recipe", "steps", "parameters", "macs", "classes"}),
        (train, {"run", "steps", "metrics", "skipped"}),
        (["eval", "run", "evaluate.top_k=[2]", photos / "val"], {"metrics", "samples", "skipped"}),
        (["embed", "run", photos, "-o", "e.npz"], {"path", "samples"}),
        (["export", "run", "-o", "m.onnx"], {"path", "opset", "max_abs_error"}),
        (["predict", "m.onnx", "size=large.jpg", "data.workers=0"], {"predictions"}),
    ]
    for arguments, keys in promised:
        code, output, _ = command(*arguments, "--json")
        assert (code, keys - json.loads(output).keys()) == (0, set())
    assert json.loads(output)["predictions"][0].keys() >= {"path", "label", "score"}


def test_results_read_well_and_a_dry_run_is_a_recipe(command, run, photos):
    assert "15 images: top1 100.00%" in command("eval", run.run)[1]
    assert command("predict", run.run, photos / "val/red/0.jpg", "--top", 2)[1].split("\t")[1] == "red"
    output = command("train", run.run, "--dry-run")[1]
    Path("saved.yaml").write_text(output)
    assert load_recipe("saved.yaml") == load_recipe(run.run)
    assert "# steps: 40" in output
    assert json.loads(command("schema")[1])["properties"].keys() >= {"extends", "model"}


def test_bad_input_exits_2_with_a_traceback_only_on_request(command, photos):
    code, output, errors = command("train", photos, "train.epoch=1")
    assert (code, output, "Traceback" in errors, "train.epochs" in errors) == (2, "", False, True)
    code, output, errors = command("train", "nowhere", "--debug", "--json")
    assert (code, json.loads(output)["exit_code"], "Traceback" in errors) == (2, 2, True)
    assert command("train", photos, "execution.device=cuda:63")[0] == 2
    assert list(Path().iterdir()) == []


def test_a_failed_run_exits_1(command, photos):
    own = ["model.name=support.user_code:takes_log_of_negatives", "model.args={}"]
    code, _, errors = command("train", photos, *as_arguments(TINY_CNN), *own)
    assert (code, "diverged" in errors, "Traceback" in errors) == (1, True, False)


def test_progress_is_plain_lines_off_a_terminal(command, photos, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    errors = command("train", photos, *as_arguments(TINY_CNN), "train.steps=3", "log.every=1")[2]
    (line,) = [line for line in errors.splitlines() if line.startswith("training 2/3")]
    assert all(word in line for word in ("loss", "images/s", "left"))
    assert "\x1b" not in errors


@pytest.mark.parametrize("no_color", ["", "1"])
def test_progress_is_a_bar_on_a_terminal(photos, no_color):
    ours, theirs = pty.openpty()
    arguments = ["train", photos, *as_arguments(TINY_CNN), "train.steps=20", "data.val=0"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "140", "NO_COLOR": no_color}
    environment = {name: value for name, value in environment.items() if value}
    process, shown = start_command(*arguments, stderr=theirs, env=environment), b""
    os.close(theirs)
    with suppress(OSError):  # how Linux says that the terminal has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait(60) == 0
    assert b"\x1b[" in shown
    assert bool(re.search(rb"\x1b\[[\d;]*[39][\d;]+m", shown)) == (not no_color)
    assert b"images/s" in shown
