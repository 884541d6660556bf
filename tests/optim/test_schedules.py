"""The schema must hold the schedules of MMPretrain, PLSC and Jacinto. Listed rates were produced by those systems."""

import math

import pytest
import torch

from parfocal import BadInputError
from parfocal.config.durations import Clock
from parfocal.config.sections.optimization import Schedule
from parfocal.optim.schedules import TimedSchedule


def rates(schedule, base, epoch, total):
    timed = TimedSchedule(Schedule.model_validate(schedule), Clock(epoch, total))
    return [timed(base, step) for step in range(total)]


def warm_up(end, start, **more):
    return {"kind": "linear", "end": end, "start": start, "final": 1, **more}


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ({"kind": "cosine", "final_value": 0.01}, lambda s, o: s.CosineAnnealingLR(o, 60, 0.01)),
        ({"kind": "linear", "final": 0.2}, lambda s, o: s.LinearLR(o, 1, 0.2, 60)),
        ({"kind": "polynomial", "power": 2}, lambda s, o: s.PolynomialLR(o, 60, 2)),
        ({"kind": "exponential", "gamma": 0.9, "every": 1}, lambda s, o: s.ExponentialLR(o, 0.9)),
        ({"kind": "step", "every": "2 epochs"}, lambda s, o: s.StepLR(o, 20)),
        ({"kind": "step", "milestones": ["50%", 45]}, lambda s, o: s.MultiStepLR(o, [30, 45])),
        ({"kind": "constant"}, lambda s, o: s.ConstantLR(o, 1)),
        (
            {"warmup": "1 epoch", "warmup_start": 0.1},
            lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 10), s.CosineAnnealingLR(o, 50)], [10]),
        ),
    ],
)
def test_plain_schedules_match_pytorch(schedule, make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, expected = make(torch.optim.lr_scheduler, optimizer), []
    for _ in range(60):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates({"warmup": 0} | schedule, 0.5, 10, 60) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("windows", "base", "epoch", "total", "expected"),
    [
        pytest.param(
            [warm_up(799, 0.02), {"begin": 800}],
            *(0.08, 588, 5000),
            {0: 0.0016, 588: 0.05929612015, 799: 0.08, 800: 0.08, 3000: 0.03701079626, 4999: 1.119002714e-08},
            id="mmpretrain-ipu-vit",
        ),
        pytest.param(
            [warm_up("20 epochs - 1", 0.001), {"begin": "20 epochs", "per": "epoch", "final_value": 1e-5}],
            *(0.001, 50, 15000),
            {1: 2e-6, 937: 0.000938, 1050: 0.0009999688431, 8437: 0.0004606285421, 14999: 1.003115691e-05},
            id="mmpretrain-swin",
        ),
        pytest.param(
            [warm_up("1 epoch - 1", 1e-7), {"kind": "step", "begin": 0, "every": "6 epochs"}],
            *(0.0002, 313, 6260),
            {1: 6.410455769e-07, 314: 0.0002, 1926: 2e-05, 5296: 2e-06},
            id="mmpretrain-overlapping",
        ),
        pytest.param(
            [warm_up("4 epochs", 0.1, per="epoch"), {"begin": "5 epochs", "per": "epoch"}],
            *(0.8, 50, 5000),
            {1: 0.08, 249: 0.8, 333: 0.7997813029, 3000: 0.3018058051, 4333: 0.04210826807},
            id="mmpretrain-regnet",
        ),
        pytest.param(
            [
                warm_up("6 epochs", 1, start_value=1e-6, origin="1 epoch", per="epoch"),
                {"origin": "1 epoch", "span": "100%", "per": "epoch", "final_value": 1e-5},
            ],
            *(0.001, 20, 8000),
            {1: 1e-6, 20: 1e-6, 100: 0.0008002, 120: 0.000999618372939, 3333: 0.0006393630227, 7999: 1.006106692e-05},
            id="plsc-timm-cosine-lagging",
        ),
        pytest.param(
            [warm_up("20 epochs + 1", 0, origin=1), {"span": "100% - 20 epochs", "final_value": 1e-6}],
            *(0.004, 20, 6000),
            {1: 0, 20: 0.00019, 400: 0.00399, 500: 0.003996916998, 4500: 0.0006689766264},
            id="plsc-timm-cosine-prefix",
        ),
        pytest.param(
            [
                {"kind": "linear", "end": 2, "start": 0, "final_value": 0.1, "hold": False},
                {"kind": "polynomial", "power": 2},
            ],
            *(0.1, 20, 400),
            {1: 0.05, 19: 0.09163973132, 266: 0.01133557233, 399: 6.312971895e-07},
            id="plsc-poly",
        ),
        pytest.param(
            [
                {"kind": "constant", "begin": f"{e} epochs", "start_value": v}
                for e, v in [(10, 0.02), (16, 0.002), (22, 2e-4)]
            ],
            *(0.2, 20, 500),
            {83: 0.2, 200: 0.02, 319: 0.02, 416: 0.002, 499: 0.0002},
            id="plsc-step",
        ),
        pytest.param(
            [
                {"kind": "constant", "end": "1 epoch", "start": 1e-3, "hold": False},
                warm_up("6 epochs", 0, origin=0, span="5 epochs", per="epoch"),
                {"origin": 0, "per": "epoch"},
            ],
            *(0.1, 3, 450),
            {0: 1e-4, 3: 0.02, 8: 0.04, 15: 0.1, 18: 0.1 * (1 + math.cos(math.pi * 6 / 150)) / 2},
            id="jacinto",
        ),
    ],
)
def test_windows_hold_foreign_schedules(windows, base, epoch, total, expected):
    actual = rates(windows, base, epoch, total)
    assert {step: actual[step] for step in expected} == pytest.approx(expected, rel=1e-8, abs=1e-18)


def test_an_exempt_group_stays_at_zero():
    assert set(rates({"final_value": 0.4}, 0.0, 5, 20)) == {0.0}


def test_a_warm_up_longer_than_the_run_is_just_cut_short():
    assert rates({"warmup": 10, "warmup_start": 0}, 1.0, 2, 4) == pytest.approx([0, 0.1, 0.2, 0.3])


def test_a_window_that_ends_before_it_begins_is_refused():
    with pytest.raises(BadInputError, match=r"schedule.windows.0 ends at step 3"):
        rates([{"begin": 5, "end": 3}], 1.0, 2, 10)
