import math

import numpy as np
import pytest
import torch

from parfocal.data.dataset import Dataset
from parfocal.tasks.regress.config import Regress
from parfocal.tasks.regress.data.invariance import judge_values
from parfocal.tasks.regress.losses import masked_loss
from parfocal.tasks.regress.metrics import METRICS, RegressionScoring
from parfocal.tasks.regress.model import Target
from parfocal.tasks.regress.ridge import RidgeHead, fit_ridge
from parfocal.training.estimate.evidence import Evidence
from parfocal.training.estimate.measurement import Measurement


def scores_of(values, truth, targets=None):
    values, truth = (torch.tensor(part, dtype=torch.float64).reshape(len(truth), -1) for part in (values, truth))
    targets = targets or [Target(name="t", median=3, spread=2)]
    return RegressionScoring(targets, Regress())(values, truth, torch.arange(len(truth)))


def test_the_metrics_of_a_worked_example():
    metrics = scores_of([2.5, 0, 2, 8], [3, -0.5, 2, 7]).metrics
    assert metrics == pytest.approx(
        {"mae": 0.5, "rmse": 0.375**0.5, "r2": 1 - 1.5 / 29.1875}
        | {"baseline_mae": 8.5 / 4, "baseline_rmse": (29.25 / 4) ** 0.5, "baseline_r2": 1 - 29.25 / 29.1875}
    )


def test_a_missing_value_masks_only_its_own_target():
    targets = [Target(name=name, median=0, spread=1) for name in "ab"]
    scores = scores_of([[1, 5], [2, 99], [3, 7]], [[1, 4], [4, np.nan], [3, 8]], targets)
    found = {name: (own["samples"], own["mae"]) for name, own in scores.details["per_target"].items()}
    assert found == {"a": (3, pytest.approx(2 / 3)), "b": (2, 1)}

    outputs = torch.tensor([[0.5, 9.0], [3.0, 0.0]], requires_grad=True)
    total, count = masked_loss(outputs, torch.tensor([[0, np.nan], [0, 0]]), Regress())
    assert (total.item(), count) == (0.125 + 2.5, 3)
    assert torch.autograd.grad(total, outputs)[0].tolist() == [[0.5, 0], [1, 0]]


def test_an_output_that_is_not_finite_is_far_off():
    assert 1e5 < scores_of([np.nan, 2], [1, 2]).metrics["mae"] < math.inf


def test_one_wild_value_does_not_set_the_scale():
    values = np.append(np.random.RandomState(0).normal(50, 10, 99), 1e6)
    assert Target.of("t", "", values).spread == pytest.approx(10, rel=0.15)
    assert Target.of("t", "", np.append(np.zeros(99), 5)).spread > 0


@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("with_bias", [True, False])
def test_ridge_is_the_textbook_solution_and_the_robust_one_minimises_hubers_loss(width, with_bias):
    random = torch.Generator().manual_seed(0)
    features, targets = (torch.randn(*shape, generator=random, dtype=torch.float64) for shape in ((20, width), (20,)))
    targets[0], penalty = 30, torch.tensor([20.0], dtype=torch.float64)
    design = np.column_stack([features, np.full(20, with_bias)])
    penalties = np.diag([20.0] * width + [0.0 if with_bias else 1.0])
    plain, robust = (fit_ridge(features, targets, penalty, limit, with_bias=with_bias)[0] for limit in (math.inf, 1))
    assert plain.numpy() == pytest.approx(np.linalg.solve(design.T @ design + penalties, design.T @ targets.numpy()))
    gradient = design.T @ (design @ robust.numpy() - targets.numpy()).clip(-1, 1) + penalties @ robust.numpy()
    assert np.abs(gradient).max() < 0.01


def test_cross_validation_does_not_learn_a_groups_value_by_heart():
    torch.manual_seed(0)
    groups = torch.arange(160) // 4
    features, targets = torch.randn(40, 64)[groups] + 0.1 * torch.randn(160, 64), torch.randn(40, 1).double()[groups]
    apart, together = (
        RidgeHead(features, targets, folds % 5, Regress(), True).cross_validate()
        for folds in (groups, torch.arange(160))
    )
    assert (together - targets).square().mean() < 0.1 < 0.7 < (apart - targets).square().mean() / targets.var()


@pytest.mark.parametrize(("name", "truth"), [("mae", (2 / math.pi) ** 0.5), ("rmse", 1), ("r2", 0.75)])
def test_the_interval_covers_the_truth_where_a_group_shares_its_error(name, truth):
    random, groups, intervals = np.random.RandomState(0), np.arange(60) // 4, []
    for _ in range(60):
        true, errors = 2 * random.randn(15)[groups], random.randn(15)[groups]
        intervals.append(Measurement.of(scores_of(true + errors, true), name, METRICS[name], groups).interval)
    assert np.mean([low <= truth <= high for low, high in intervals]) >= 0.88
    assert np.median([high - low for low, high in intervals]) < 1.1


def test_the_lowest_of_many_errors_is_not_believed():
    random, images, picked, estimates = np.random.RandomState(0), Dataset("", None, np.arange(5), None, ""), [], []
    for _ in range(30):
        evidence, best = Evidence(), (math.inf, 0)
        for step in range(6):
            scores = scores_of(random.randn(5), np.zeros(5))
            best = min(best, (scores.metrics["mae"], step))
            evidence.observe(scores, "mae", METRICS["mae"], images, step=step, is_best=best[1] == step)
        picked.append(best[0])
        estimates.append(evidence.estimate("mae", METRICS["mae"], best[1], "images").value)
    assert np.mean(picked) < 0.55
    assert np.mean(estimates) == pytest.approx((2 / math.pi) ** 0.5, abs=0.13)


def test_a_change_is_harmless_only_if_the_target_shows_and_survives():
    truth, noise, more = np.random.RandomState(0).randn(3, 200, 1)
    seen = truth + 0.5 * noise
    assert judge_values(seen, truth + 0.5 * more[::-1] * noise.std() / more.std() + 3, truth, "t").is_harmless
    assert judge_values(seen, -seen, truth, "t").is_harmful
    blind = judge_values(0.1 * noise, 0.1 * noise, truth, "t")
    assert (blind.is_harmless, blind.is_harmful) == (False, False)
