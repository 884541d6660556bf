"""DINO's loss, centre, schedules, head and k-NN, against the original's figures and naive versions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from parfocal.config.durations import Clock
from parfocal.config.loader import load_recipe
from parfocal.core.contracts import Batch
from parfocal.tasks.dino import knn
from parfocal.tasks.dino.config import Dino, Head, Knn
from parfocal.tasks.dino.loss import cross_view_loss, teacher_temperature
from parfocal.tasks.dino.network import Prototypes
from parfocal.training.setup.assembly import assemble

from support import TINY_DINO

# From the original code: three views of three images, in the last of four epochs from 0.04 to 0.07.
ORACLE = {
    "student": [
        [0.228, -0.211, -0.457, 0.453, 0.38],
        [0.022, 0.275, 0.011, -0.083, -0.4],
        [0.14, -0.09, -0.203, -0.177, 0.363],
        [0.536, -0.34, 0.335, 0.244, 0.246],
        [0.262, -0.049, -0.261, -0.357, -0.155],
        [-0.085, -0.026, -0.15, 0.464, -0.14],
        [-0.296, 0.247, -0.005, 0.318, -0.193],
        [0.255, -0.047, 0.08, -0.144, -0.049],
        [-0.357, -0.148, -0.205, 0.084, -0.211],
    ],
    "teacher": [
        [-0.256, 0.403, 0.715, -0.478, -0.204],
        [-0.265, -0.08, 0.141, 0.471, 0.57],
        [-0.143, -0.756, -0.263, 0.335, -0.476],
        [0.268, 0.186, -0.39, -0.045, -0.012],
        [-0.024, -0.425, -0.047, -0.082, 0.269],
        [-0.187, 0.207, 0.424, 0.237, 0.223],
    ],
    "center_before": [-0.0030617, -0.0061183, -0.0142417, 0.0083833, 0.0116817],
    "loss": 3.4742137,
    "grad_student": [
        [-0.5627323, -0.1994019, -1.4e-06, 0.51853, 0.2436056],
        [0.0412311, 0.7061236, 0.0377055, 0.0141148, -0.7991751],
        [0.0794564, -0.0216214, -0.7352778, -0.0335912, 0.711034],
        [0.6703651, -0.008411, -0.7349939, 0.0361553, 0.0368846],
        [0.7806665, 0.0347395, 0.0020885, -0.1671896, -0.6503048],
        [0.0023248, 0.0061069, 0.0015432, -0.0119207, 0.0019458],
        [-0.6156849, 0.3236887, -0.7820473, 1.076679, -0.0026356],
        [1.2780551, 0.0629738, 0.2099251, -0.1504385, -1.4005154],
        [0.0154656, 0.104838, -0.6620516, 0.4990023, 0.0427457],
    ],
    "center_after": [-0.0128722, -0.0132565, -0.0031508, 0.014845, 0.0166802],
}


def assembled(**settings):
    return assemble(load_recipe("synthetic", TINY_DINO | {k.replace("__", "."): v for k, v in settings.items()}))


def test_loss_gradient_and_centre_are_the_originals():
    task = assembled(
        dino={"head": {"outputs": 5}, "teacher_temperature": 0.07, "temperature_warmup": "4 epochs"},
        train={"batch_size": 3, "epoch_size": 3},
    ).task
    expected = {name: torch.tensor(value, dtype=torch.float64) for name, value in ORACLE.items()}
    student, labels = expected["student"].requires_grad_(), torch.zeros(3)
    task.state = {"center": expected["center_before"]}
    loss = task.loss([student[:6], student[6:], expected["teacher"]], Batch((), labels, labels, step=3), range(3))
    (loss.total / 3).backward()
    centre = task.next_state({name: total / 3 for name, total in loss.statistics.items()})["center"]
    found = {"loss": loss.total / 3, "grad_student": student.grad, "center_after": centre}
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-5, rtol=1e-5)


@given(st.integers(0, 5), st.integers(1, 3), st.integers(0, 99))
def test_summing_the_views_first_changes_nothing(local_crops, samples, seed):
    generator = torch.Generator().manual_seed(seed)
    student, teacher = (
        torch.randn(4 + local_crops, samples, 7, generator=generator).double().split([2 + local_crops, 2])
    )
    targets = teacher.softmax(2)
    pairs = [(i, j) for i in range(2) for j in range(len(student)) if i != j]
    naive = [functional.cross_entropy(student[j] / 0.1, targets[i], reduction="none") for i, j in pairs]
    ours = cross_view_loss(student[:2], student[2:] if local_crops else None, targets, 0.1)
    torch.testing.assert_close(ours, torch.stack(naive).mean(0))


def test_the_published_schedules_are_the_originals():
    small = {key: value for key, value in TINY_DINO.items() if key != "task"}
    lengths = {"data.train": "synthetic", "train.epochs": 5, "train.epoch_size": 32}
    warmup = {"schedule.windows.0.end": "2 epochs - 1", "schedule.windows.1.begin": "2 epochs"}
    assembly = assemble(load_recipe("dino-vit-base", small | lengths | warmup))
    found = {
        "lr": assembly.optimization.lr,
        "decay": assembly.optimization.weight_decay,
        "momentum": assembly.task.ema_models["teacher"].decay,
    }
    steps = (0, 3, 7, 8, 13, 19)
    assert {name: [value(step) for step in steps] for name, value in found.items()} == {
        "lr": pytest.approx([0, 2.1428571e-4, 5e-4, 5e-4, 3.1507535e-4, 9.5015063e-6]),
        "decay": pytest.approx([0.04, 0.059618826, 0.13828171, 0.16437694, 0.30171829, 0.3977839]),
        "momentum": pytest.approx([0.996, 0.99621799, 0.99709202, 0.99738197, 0.99890798, 0.99997538], rel=1e-8),
    }
    settings = Dino(teacher_temperature=0.07, temperature_warmup="4 epochs")
    temperatures = [teacher_temperature(settings, Clock(2, 20), step) for step in range(10)]
    assert temperatures == pytest.approx([0.04, 0.04, 0.05, 0.05, 0.06, 0.06, 0.07, 0.07, 0.07, 0.07])


def test_the_last_layer_is_pytorchs_weight_norm():
    ours, vectors = Prototypes(Head(outputs=6, bottleneck=4, fixed_gain=False)), torch.randn(3, 4)
    stock = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6, bias=False))
    gain, direction = stock.parameters()
    ours.load_state_dict({"gain": gain, "weight": direction})
    gradients = torch.autograd.grad(ours(vectors).sin().sum(), [ours.gain, ours.weight])
    torch.testing.assert_close(gradients, torch.autograd.grad(stock(vectors).sin().sum(), [gain, direction]))


def test_local_crops_get_the_position_grid_by_the_published_factor():
    network = assembled(data__size=56).task.network
    grid = network.pos_embed[:, 1:].view(1, 14, 14, -1).permute(0, 3, 1, 2)
    expected = functional.interpolate(grid, scale_factor=6.1 / 14, mode="bicubic").flatten(2).mT
    torch.testing.assert_close(network._pos_embed(torch.zeros(1, 6, 6, 24))[:, 1:], expected)


@pytest.mark.parametrize("among_themselves", [False, True])
def test_knn_in_blocks_is_knn(monkeypatch, among_themselves):
    monkeypatch.setattr(knn, "_GALLERY_AT_ONCE", 7)
    torch.manual_seed(0)
    gallery, labels = functional.normalize(torch.randn(40, 5)), torch.randint(3, (40,))
    queries = gallery[10:20] if among_themselves else functional.normalize(torch.randn(10, 5))
    votes = knn.knn_votes(queries, gallery, labels, 3, Knn(k=9), torch.arange(10, 20) if among_themselves else None)
    for query, found in zip(queries, votes, strict=True):
        cosines, nearest = (gallery @ query).sort(descending=True)
        kept = slice(among_themselves, 9 + among_themselves)
        naive = torch.bincount(labels[nearest[kept]], (cosines[kept] / 0.07).exp(), 3)
        torch.testing.assert_close(found / found.sum(), naive / naive.sum())
