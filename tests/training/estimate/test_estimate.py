import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import parfocal
from parfocal.core.contracts import Scores
from parfocal.core.intervals import effective_samples, student, wilson
from parfocal.core.metrics import Metric
from parfocal.data.dataset import Dataset
from parfocal.tasks.classify.metrics import ClassifierScoring
from parfocal.tasks.common.linear_head import Embedded, out_of_fold_logits
from parfocal.training.estimate.evidence import Evidence
from parfocal.training.estimate.measurement import Measurement

from support import TINY_CNN, assert_identical, last_state


def scores_of(is_right):
    logits = torch.tensor([[1.0, 0.0] if one else [0.0, 1.0] for one in is_right])
    truth = torch.tensor([[True, False]] * len(is_right))
    return ClassifierScoring("ab", [1], "softmax").of_logits(logits, truth, torch.arange(len(is_right)))


def after(looks, head=None, *, by_image=True):
    """The estimate of a run whose evaluations went so, and whose best one is deployed."""
    evidence, best = Evidence(head=head), (-1, 0)
    images = Dataset("", None, np.arange(len(looks[0])), np.zeros(len(looks[0]), int), "ab")
    for step, look in enumerate(looks):
        scores, best = scores_of(look), max(best, (np.mean(look), step))
        scores = scores if by_image else Scores(scores.metrics, scores.samples)
        evidence.observe(scores, "top1", Metric(""), images, step=step, is_best=best[1] == step)
    return Evidence.model_validate_json(evidence.model_dump_json()).estimate("top1", Metric(""), best[1], "images")


@pytest.mark.parametrize(("freedom", "tabulated"), [(2, 4.303), (3, 3.182), (9, 2.262), (100, 1.984)])
def test_students_quantile(freedom, tabulated):
    assert student(freedom) == pytest.approx(tabulated, rel=0.01)


@pytest.mark.parametrize("concentration", [0.01, 1, 100])
def test_the_interval_covers_the_truth_however_alike_a_group_fares(concentration):
    random, groups, covered, widths = np.random.RandomState(0), np.arange(200) // 10, [], []
    for _ in range(400):
        is_right = random.rand(200) < random.beta(0.8 * concentration, 0.2 * concentration, 20)[groups]
        low, high = wilson(is_right.mean(), effective_samples(groups, is_right.astype(float)))
        covered.append(low <= 0.8 <= high)
        widths.append(high - low)
    true_deviation = np.sqrt(0.16 * (1 + 9 / (1 + concentration)) / 200)
    assert np.mean(covered) >= 0.92
    assert np.mean(widths) < 1.25 * 2 * 1.96 * true_deviation


def test_the_best_of_eleven_looks_at_chance_is_still_chance():
    runs = np.random.RandomState(0).rand(60, 11, 10) < 0.5
    assert runs.mean(2).max(1).mean() > 0.72
    assert np.mean([after(looks).value for looks in runs]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([after(looks, by_image=False).value for looks in runs]) == pytest.approx(0.5, abs=0.07)


def test_a_look_that_is_better_everywhere_keeps_its_score():
    estimate = after([np.arange(50) < 10, np.arange(50) < 45, np.arange(50) < 20])
    assert (estimate.value, estimate.samples) == (pytest.approx(0.9), 50)
    assert (estimate.low, estimate.high) == pytest.approx((0.786, 0.957), abs=1e-3)  # Wilson's for 45 of 50


def test_fine_tuning_moves_the_heads_figure_only_as_far_as_the_hold_out_shows():
    head, start = Measurement(value=0.8, samples=300, effective=300), np.arange(30) < 24
    kept = after([start, np.arange(30) < 10], head)
    assert (kept.value, kept.samples, (kept.low, kept.high)) == (0.8, 300, wilson(0.8, 300))
    lucky = after([start, np.arange(30) < 26], head)
    assert 0.8 < lucky.value < 26 / 30
    assert lucky.high - lucky.low > 1.5 * (kept.high - kept.low)
    transformed = after([np.arange(30) < 12, np.arange(30) < 29], head.model_copy(update={"value": 0.4}))
    assert 0.85 < transformed.value < 29 / 30 < transformed.high
    flawless = after([np.arange(30) < 26, np.arange(30) < 30], head.model_copy(update={"value": 0.94}))
    assert 0.94 < flawless.value < 0.98
    ample = after([np.arange(200) < 80, np.arange(200) < 190], head.model_copy(update={"value": 0.4}))
    assert (ample.value, ample.samples) == (pytest.approx(0.95), 200)


def test_cross_validating_the_head_does_not_learn_a_groups_label_by_heart():
    torch.manual_seed(0)
    groups = np.arange(240) // 4
    features, labels = torch.randn(60, 64)[groups] + 0.1 * torch.randn(240, 64), groups % 2
    loss = lambda logits, targets: torch.nn.functional.cross_entropy(logits, targets, reduction="none")  # noqa: E731

    def accuracy(groups):
        images = Embedded(features, torch.eye(2)[labels] > 0, labels, groups)
        indices, logits = out_of_fold_logits(images, loss, 0, with_bias=True)
        assert len(indices) == 240
        return (logits.argmax(1).numpy() == labels).mean()

    assert accuracy(groups) < 0.65 < 0.95 < accuracy(np.arange(240))


@pytest.mark.parametrize("held_out", [0.1, 0])
def test_a_fitted_head_is_estimated_on_all_images_and_the_output_leads_with_it(run, photos, command, held_out):
    save_file(load_file(run.run / "model.safetensors"), "plain.safetensors")
    settings = TINY_CNN | {"model.pretrained": "plain.safetensors", "model.new_head": True, "train.steps": 0}
    result = parfocal.train(photos / "train", settings | {"data.val": held_out, "log.report": True}, output="run")
    assert (result.estimate.samples, result.estimate.metric) == (36, "top1")
    assert result.estimate.low < 0.95 < result.estimate.value <= result.estimate.high
    assert result.estimate.method in result.report.read_text()
    _, score, *_, place, _, _, first, _ = command("train", "run", "--resume")[1].replace("\n\n", "\n", 1).splitlines()
    assert score.startswith(f"Accuracy to expect on new images: {result.estimate.value:.1%} (95% interval")
    assert (place.startswith("The model is in run"), first) == (True, "  parfocal predict run IMAGE_OR_FOLDER")
    assert json.loads(command("train", "run", "--resume", "--json")[1])["estimate"] == vars(result.estimate)


def test_folds_score_every_image_once_while_the_model_learns_from_all_and_they_resume(photos):
    settings = TINY_CNN | {"train.steps": 4, "evaluate.folds": 3}
    result = parfocal.train(photos / "train", settings, output="run")
    records = [json.loads(path.read_text()) for path in sorted(Path("run/folds").glob("*/run.json"))]
    assert json.loads(Path("run/run.json").read_text())["data"]["data.train"]["samples"] == 36
    assert [[part["samples"] for part in one["data"].values()] for one in records] == [[24, 12]] * 3
    assert len({one["data"]["data.test"]["fingerprint"] for one in records}) == 3
    assert result.estimate.samples == 36
    assert result.estimate.value == pytest.approx(np.mean([one["test"]["metrics"]["top1"] for one in records]))

    first, third = Path("run/folds/1/model.safetensors").read_bytes(), last_state("run/folds/3")
    shutil.rmtree("run/folds/3")
    assert parfocal.train("run", resume=True).estimate == result.estimate
    assert Path("run/folds/1/model.safetensors").read_bytes() == first
    assert_identical(last_state("run/folds/3"), third)


def test_more_folds_than_groups_are_refused_before_training(photos):
    with pytest.raises(parfocal.BadInputError, match="only 36 groups"):
        parfocal.train(photos / "train", TINY_CNN | {"evaluate.folds": 40}, dry_run=True)
