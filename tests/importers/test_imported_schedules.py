"""Converted schedules, at every step, against each system's own rule written out plainly."""

import math

import pytest

from support.foreign import GRAPHCORE, MMPRETRAIN_ON_IPU, mmpretrain, native, rates, written

EPOCHS, EPOCH = 20, 7


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


def mmengine_tick(entry, rate, count):
    """MMEngine's schedulers each change one running value."""
    unit = EPOCH if entry.get("convert_to_iter_based") else 1
    begin, end = entry.get("begin", 0) * unit, entry.get("end", EPOCHS if entry.get("by_epoch", True) else 140) * unit
    k, last, floor = count - begin, end - begin - 1, entry.get("eta_min", 0)
    if not begin <= count < end:
        return rate
    match entry["type"]:
        case "LinearLR":
            line = [entry["start_factor"] + (1 - entry["start_factor"]) * n / last for n in (k, k - 1)]
            return rate * line[0] / (line[1] if k else 1)
        case "ConstantLR":
            return rate * entry["factor"] ** ((k == 0) - (k == last))
        case "MultiStepLR":
            return rate * 0.1 ** [unit * one for one in entry["milestones"]].count(k)
        case _ if k == 0:
            return rate
        case "CosineAnnealingLR":
            period = entry["T_max"] * unit if "T_max" in entry else end - begin
            return floor + (rate - floor) * cosine(k / period) / cosine((k - 1) / period)
        case "StepLR":
            return rate * entry["gamma"] ** (k % (entry["step_size"] * unit) == 0)
        case "ExponentialLR":
            return rate * entry["gamma"]
        case "PolyLR":
            return floor + (rate - floor) * ((last - k) / (last - k + 1)) ** entry["power"]


WARMUP = {"type": "LinearLR", "start_factor": 0.01, "end": 4}
BY_UPDATE = {"convert_to_iter_based": True}


@pytest.mark.parametrize(
    "entries",
    [
        [{"type": "MultiStepLR", "milestones": [5, 11]}],
        [WARMUP | BY_UPDATE, {"type": "CosineAnnealingLR", "eta_min": 1e-4, "begin": 4}],
        [WARMUP | BY_UPDATE, {"type": "CosineAnnealingLR", "begin": 4, "end": 20} | BY_UPDATE],
        [WARMUP, {"type": "CosineAnnealingLR", "T_max": 18, "begin": 4, "end": 15}],
        [WARMUP | BY_UPDATE, {"type": "StepLR", "step_size": 3, "gamma": 0.5}],
        [WARMUP | {"by_epoch": False, "end": 30}, {"type": "MultiStepLR", "milestones": [3], "begin": 6}],
        [{"type": "ConstantLR", "factor": 0.1, "by_epoch": False, "end": 9}, {"type": "ExponentialLR", "gamma": 0.9}],
        [{"type": "PolyLR", "power": 2.0, "eta_min": 1e-3, "by_epoch": False, "begin": 10}],
    ],
    ids=lambda entries: "+".join(entry["type"] for entry in entries),
)
def test_mmengines_schedulers(entries):
    rate, wanted = 0.01, []
    for step in range(EPOCHS * EPOCH):
        for entry in entries:
            if not entry.get("by_epoch", True) or entry.get("convert_to_iter_based"):
                rate = mmengine_tick(entry, rate, step)
            elif step % EPOCH == 0:
                rate = mmengine_tick(entry, rate, step // EPOCH)
        wanted.append(rate)
    assert rates(native(mmpretrain(f"param_scheduler = {entries}")), EPOCH) == pytest.approx(wanted, rel=1e-9)


def test_the_ipu_schedule_has_the_rates_that_mmengine_gave():
    ours = rates(native(mmpretrain(MMPRETRAIN_ON_IPU)), 588)
    theirs = {0: 0.0016, 333: 0.034274843554442935, 799: 0.08, 800: 0.08, 3000: 0.03701079625654301}
    assert {step: ours[step] for step in theirs} == pytest.approx(theirs, rel=1e-9)
    assert ours[-1] == pytest.approx(1.119002714489171e-08, rel=1e-9)


def timm_cosine(time, warmup, total, prefix):
    lagging = time - 1
    if lagging < warmup:
        return 1e-3 + (0.1 - 1e-3) * max(lagging, 0) / warmup
    return 1e-4 + (0.1 - 1e-4) * cosine((lagging - warmup) / (total - warmup) if prefix else lagging / total)


TIMM_COSINE = {"name": "TimmCosine", "learning_rate": 0.1, "eta_min": 1e-4, "warmup_epoch": 3, "warmup_start_lr": 1e-3}


@pytest.mark.parametrize(
    ("scheduler", "rule"),
    [
        (TIMM_COSINE | {"decay_unit": "epoch"}, lambda t: timm_cosine(t // EPOCH, 3, 20, False)),
        (TIMM_COSINE | {"decay_unit": "step", "warmup_prefix": True}, lambda t: timm_cosine(t, 21, 140, True)),
        (TIMM_COSINE, lambda t: timm_cosine(t, 3, 20, False) if t < 4 else 1e-4 + 0.0999 * cosine((t - 1) % 20 / 20)),
        (
            {"name": "Step", "boundaries": [4, 9], "values": [0.2, 0.05, 0.04], "decay_unit": "epoch"},
            lambda t: [0.2, 0.05, 0.04][(t >= 28) + (t >= 63)],
        ),
        (
            {"name": "Poly", "learning_rate": 0.1, "decay_unit": "step", "warmup_steps": 10, "warmup_end_lr": 0.1},
            lambda t: 0.01 * t if t < 10 else 0.1 * (1 - (t - 10) / 130) ** 2,
        ),
        (
            {"name": "ViTLRScheduler", "learning_rate": 0.1, "warmup_steps": 10},
            lambda t: 0.1 * min(1, t / 10) * cosine(max(0, t - 10) / 130),
        ),
    ],
)
def test_plscs_schedulers(scheduler, rule):
    file = {"Global": {"epochs": EPOCHS}, "Model": {"name": "cnn_mini"}, "LRScheduler": scheduler}
    assert rates(native(written("mine.yaml", file)), EPOCH) == pytest.approx(list(map(rule, range(140))), rel=1e-9)


def test_graphcores_schedule():
    wanted = [max(1e-5, 0.002 * t / 13) for t in range(14)] + [1e-5 + 0.00199 * cosine(t / 56) for t in range(56)]
    assert rates(native(written("configs.yml", GRAPHCORE) + ":plain"), EPOCH) == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize(
    ("scheduler", "rule"),
    [
        ("cosine", lambda epoch: cosine(epoch / 20)),
        ("step", lambda epoch: 0.1 ** ((epoch >= 8) + (epoch >= 12))),
        ("poly", lambda epoch: (1 - epoch / 20) ** 2),
        ("exponential", lambda epoch: 0.1 ** (epoch // 4)),
    ],
)
def test_jacintos_schedules(scheduler, rule):
    settings = {"scheduler": scheduler, "epochs": 20, "milestones": [8, 12], "polystep_power": 2, "step_size": 4}
    by_epoch = [1e-4, 0.02, 0.04, 0.06, 0.08, 0.1, *(0.1 * rule(epoch) for epoch in range(6, 20))]
    wanted = [rate for rate in by_epoch for _ in range(EPOCH)]
    assert rates(native(written("mine.yaml", settings)), EPOCH) == pytest.approx(wanted, rel=1e-9)
