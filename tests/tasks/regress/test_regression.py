import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import parfocal
from parfocal import BadInputError
from parfocal.api.recipes import recipe_from
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.task_data import task_data

from support import TINY_CNN, TINY_RESNET, as_arguments, assert_identical, last_state, logged

BOTH = {"data.table.label_column": ["price", "wear"]}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Red sets the price, in thousands, and blue the wear, in millionths. Every fifth wear is missing."""
    root, random = tmp_path_factory.mktemp("parts"), np.random.RandomState(0)
    for split, count in (("train", 80), ("test", 20)):
        rows = ["image;price;wear"]
        for number, (red, blue) in enumerate(random.rand(count, 2)):
            pixels = random.normal((40 + 170 * red, 128, 40 + 170 * blue), 15, (16, 16, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{split}{number}.png")
            row = f";{50_000 + 9000 * red:.2f};" + f"{blue * 1e-6:.9f}" * bool(number % 5)
            rows.append(f"{split}{number}.png" + row.replace(".", ","))
        (root / f"{split}.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def trained(parts, tmp_path_factory):
    settings = TINY_CNN | BOTH | {"train.epochs": 12, "optimizer.lr": 0.02, "evaluate.every": "25%", "log.report": True}
    return parfocal.train(parts, settings, output=tmp_path_factory.mktemp("runs") / "run")


def truth_of(table):
    rows = list(csv.reader(table.read_text().splitlines(), delimiter=";"))[1:]
    values = np.array([[float(cell.replace(",", ".") or "nan") for cell in row[1:]] for row in rows])
    return [table.parent / row[0] for row in rows], values


def table_of(parts, header, rows, name="table.csv"):
    Path(name).write_text("\n".join([header, *(f"{parts}/train{number}.png,{row}" for number, row in enumerate(rows))]))
    return name


def splits_of(table, **overrides):
    recipe = recipe_from(table, {"task": "regress"} | overrides, trust_code=False)
    return task_data(recipe.changed(data=locate_splits(recipe))).open()


def test_it_learns_targets_of_any_size_and_reports_in_their_units(trained, parts):
    assert trained.estimate.metric == "r2"
    assert trained.estimate.low < trained.estimate.value < trained.estimate.high <= 1
    assert trained.test["r2"] > 0.8 > 0 >= trained.test["baseline_r2"]
    files, truth = truth_of(parts / "test.csv")
    values = np.array([list(one.value.values()) for one in parfocal.predict(trained.run, files).predictions])
    per_target = parfocal.eval(trained.run, parts / "test.csv").details["per_target"]
    assert [own["mae"] for own in per_target.values()] == pytest.approx(np.nanmean(abs(values - truth), 0), rel=1e-3)
    assert [own["samples"] for own in per_target.values()] == [20, 16]
    assert parfocal.eval(trained.run).metrics == pytest.approx(trained.metrics, rel=1e-3)

    page = trained.report.read_text()
    assert all(f"<h2>{title}</h2>" in page for title in ("Targets", "Predicted against true", "Worst cases"))
    assert "Left out" not in page


def test_the_lowest_error_picks_the_weights_and_a_resume_is_exact(parts, command):
    settings = TINY_CNN | {"data.table.label_column": "price", "train.steps": 6, "evaluate.every": 1, "ema": 0.5}
    code, output, errors = command("train", parts / "train.csv", *as_arguments(settings), "-o", "whole")
    assert (code, "so the task is regress" in errors, "Mean absolute error to expect on new images: " in output) == (
        0,
        True,
        True,
    )
    scores = [entry["metrics"]["mae"] for entry in logged("whole", "eval")]
    assert json.loads(Path("whole/run.json").read_text())["model"]["metrics"]["mae"] == min(scores) < max(scores)
    parfocal.train(parts / "train.csv", settings | {"train.stop_at": 3}, output="parted")
    parfocal.train(parts / "train.csv", settings, output="parted", resume=True)
    assert_identical(last_state("whole"), last_state("parted"))

    parfocal.predict("whole", parts / "test0.png", output="out.csv")
    value = parfocal.predict("whole", parts / "test0.png").predictions[0].value
    assert Path("out.csv").read_text().splitlines() == ["path,value,unknown", f'"{parts}/test0.png",{value},"false"']
    assert command("predict", "whole", parts / "test0.png")[1] == f"{parts}/test0.png\t{value:.6g}\n"
    assert "of the median" in command("eval", "whole")[1]


def test_every_export_gives_the_targets_units(trained, parts):
    files, _ = truth_of(parts / "test.csv")
    expected = np.array([list(one.value.values()) for one in parfocal.predict(trained.run, files).predictions])
    folder = parfocal.export(trained.run, output="model/").path
    for model in (folder, folder / "model.onnx"):
        found = [list(one.value.values()) for one in parfocal.predict(model, files).predictions]
        assert np.array(found) == pytest.approx(expected, rel=1e-3, abs=0)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [output.name for output in session.get_outputs()] == ["values", "embeddings"]
    plain = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(plain))
    with torch.no_grad():
        assert plain(transform(Image.open(files[0]))[None])[0].numpy() == pytest.approx(expected[0], rel=1e-3, abs=0)
    assert parfocal.embed(folder / "model.onnx", files).embeddings.shape == (20, 8)

    again = parfocal.train(parts, TINY_CNN | BOTH | {"model.pretrained": str(folder), "train.steps": 0})
    assert again.test == pytest.approx(trained.test, rel=1e-3)


def test_int8_is_judged_in_the_targets_units(trained):
    result = parfocal.quantize(trained.run, {"quantization.calibration.samples": 32}, output="model.int8.onnx")
    assert result.float == pytest.approx(trained.metrics, rel=1e-3)
    assert result.quantized["r2"] == pytest.approx(result.float["r2"], abs=0.05)
    assert 15 < result.sqnr < 60  # it would be far more, were the price's offset taken for signal


def test_the_head_is_fitted_first_and_estimated_on_every_image(trained, parts):
    save_file(load_file(trained.run / "model.safetensors"), "plain.safetensors")
    settings = {"data.table.label_column": "price", "model.pretrained": "plain.safetensors", "train.steps": 0}
    result = parfocal.train(parts, TINY_CNN | settings)
    assert (result.estimate.samples, result.estimate.metric) == (80, "mae")
    assert result.estimate.low / 1.3 < result.test["mae"] < result.estimate.high * 1.3 < result.test["baseline_mae"]


def test_micro_batches_with_missing_values_align_and_it_plans(parts):
    assert parfocal.align(
        parts, TINY_CNN | BOTH | {"execution.micro_batch": 2, "train.norm_batch": 2}, updates=1
    ).aligned
    assert parfocal.plan({"task": "regress"}, TINY_CNN, devices=2, memory="1GB").fits


@pytest.mark.slow
def test_a_pipeline_hands_the_targets_down(parts):
    layout = {"execution.processes": 2, "execution.pipeline": 2, "execution.micro_batch": 4, "train.norm_batch": 4}
    assert parfocal.align(parts, TINY_RESNET | BOTH | layout, updates=1).aligned


@pytest.mark.parametrize(
    ("header", "cells", "task"),
    [
        ("image,score", ["0.5", "1", "2.25"], "regress"),
        ("image,label", ['"3,5"', "4", '"4,5"'], "regress"),
        ("image,wear", ["0"] * 60 + ["0.5"], "regress"),
        ("image,label", ["0.0", "1.0", "2.0"], "classify"),
        ("image,label", ["v1.1", "v1.2"], "classify"),
        ("image,label", ["1", '"1,2"', '"2,3"', "3"], "classify"),
        ("image,label,weight", ["cat,1.5", "dog,2.5"], "classify"),
        ("image,label", [str(number % 25) for number in range(80)], "classify"),
    ],
)
def test_fractions_mean_regression(parts, header, cells, task):
    assert recipe_from(table_of(parts, header, cells), (), trust_code=False).task == task
    assert recipe_from("table.csv", ["task=classify"], trust_code=False).task == "classify"


def test_many_rare_whole_numbers_may_be_either(parts):
    with pytest.raises(BadInputError, match=r"57 different whole numbers.*task=regress.*task=classify"):
        parfocal.train(table_of(parts, "image,age", [number * 7 % 57 for number in range(80)]))


def test_a_classifier_of_fractions_resumes_as_it_began(parts):
    table = table_of(parts, "image,label", ["0.5", "1.5"] * 8)
    parfocal.train(table, TINY_CNN | {"task": "classify", "train.steps": 2, "train.stop_at": 1}, output="run")
    assert "top1" in parfocal.train(table, TINY_CNN | {"train.steps": 2}, output="run", resume=True).metrics


def test_folders_and_objects_may_be_labelled_with_numbers(parts):
    for number in range(8):
        Path(f"d/{number % 2}.5").mkdir(parents=True, exist_ok=True)
        shutil.copy(parts / f"train{number}.png", f"d/{number % 2}.5")
    assert set(splits_of("d").train.values.ravel()) == {0.5, 1.5}
    items = torch.utils.data.TensorDataset(torch.rand(4, 3, 8, 8), torch.tensor([-1, 0.1, 2, 3e-9]))
    assert splits_of(items, **{"data.val": 0}).train.values.ravel().tolist() == [-1, 0.1, 2, 3e-9]
    assert [recipe_from(data, (), trust_code=False).task for data in ("d", items)] == ["regress"] * 2


@pytest.mark.parametrize(
    ("header", "cells", "problem"),
    [
        ("image,age", ["1", "2", "old"], r"table.csv:4: 'old' in 'age' is no number"),
        ("image,age", ["1", "2,5"], r"table.csv:3: the row has more cells"),
        ("image,age,price", ["1,5", "7,2", "3,9"], r"label_column=age .*\n.*label_column=price"),
        ("image,kind,site", ["a,b", "c,d"], "no column of numbers"),
        ("image,age", ["", "NA"], "No image .* has a value"),
        ("image,age", ["3"] * 8, "'age' is 3 for every training image"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(parts, header, cells, problem):
    with pytest.raises(BadInputError, match=problem):
        parfocal.train(table_of(parts, header, cells), TINY_CNN | {"task": "regress"}, dry_run=True)


def test_the_hold_out_spans_the_values(parts):
    values = np.random.RandomState(0).permutation(80) ** 2
    held = splits_of(table_of(parts, "image,n,user_id,value", [f"{n},{n * 3},{v}" for n, v in enumerate(values)]))
    assert sorted((held.val["val"].values.ravel() ** 0.5 // 10).tolist()) == list(range(8))


@pytest.mark.parametrize("patients", [5, 20])
def test_a_patient_stays_on_one_side_though_each_has_an_age_of_their_own(parts, patients):
    rows = [f"p{number % patients},{30.5 + number % patients}" for number in range(80)]
    splits = splits_of(table_of(parts, "image,patient_id,age", rows))
    assert not splits.leak("data.val.val")
    assert set(splits.val["val"].values.ravel()).isdisjoint(splits.train.values.ravel())


def test_a_changed_value_stops_a_resume(parts):
    cells = [str(number / 4) for number in range(16)]
    settings = TINY_CNN | {"train.steps": 2, "train.stop_at": 1}
    parfocal.train(table_of(parts, "image,wear", cells), settings, output="run")
    with pytest.raises(BadInputError, match=r"relabelled.*'0\.25' to '0\.26'"):
        parfocal.train(table_of(parts, "image,wear", ["0", "0.26", *cells[2:]]), settings, output="run", resume=True)
