"""Margins, sampling, the split softmax, rounding and verification, against PLSC's figures and naive versions."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from parfocal.config.sections.execution import Centers
from parfocal.config.sections.optimization import Optimizer
from parfocal.execution.centers import softmax, table
from parfocal.execution.centers.softmax import SplitSoftmax
from parfocal.execution.centers.table import CenterTable, own_classes
from parfocal.tasks.recognize.centers import initial_centers, sampled_classes
from parfocal.tasks.recognize.metrics import rank1
from parfocal.tasks.recognize.verification import Roc, best_cosine, fold_accuracies, is_sorted

from support import TINY_FACES, Bench

# From PLSC: margins, scale and features; then the loss, and the gradients of the first feature and the fourth centre.
CENTRES = [[0.12, 1.4, -0.2], [-0.57, 0.96, 0.28], [2.14, 1.04, 0.55], [-0.37, -0.12, 0.66], [1.81, -0.68, 0.88]]
FEATURES = [[-1.34, -0.47, 0.1], [0.13, -0.75, -0.04], [-0.48, 0.53, 0.49], [2.25, 0.0, 1.29]]
PAST_PI = [[-0.02, -1.35, 0.1], [-0.27, -0.22, 0.71], [-0.48, 0.53, 0.49], [2.25, 0.0, 1.29]]
ORACLE = [
    (
        {"m1": 1, "m2": 0.5, "m3": 0},
        64,
        FEATURES,
        39.975734,
        [2.836504, -5.946013, 10.062887],
        [-21.821265, 26.734064, -7.372395],
    ),
    (
        {"m1": 1, "m2": 0, "m3": 0.4},
        64,
        FEATURES,
        42.528876,
        [4.010911, -9.20314, 10.491444],
        [-22.691573, 30.344045, -7.203934],
    ),
    (
        {"m1": 1.35, "m2": 0, "m3": 0},
        64,
        FEATURES,
        38.444275,
        [2.758609, -5.729978, 10.034463],
        [-18.445369, 19.02394, -6.881687],
    ),
    (
        {"m1": 1, "m2": 0.3, "m3": 0.2},
        32,
        FEATURES,
        21.609197,
        [1.696479, -3.744652, 5.132945],
        [-11.149024, 14.412651, -3.629728],
    ),
    (
        {"m1": 1, "m2": 0.5, "m3": 0},
        64,
        PAST_PI,
        23.902346,
        [13.440206, -0.095656, 1.39668],
        [-4.468361, 13.539176, -0.043322],
    ),
]
DISTANCES = """
3.5685 1.3965 0.8825 2.8585 0.0655 2.7405 0.6625 0.2525 1.7585 1.0725 0.3695 3.7935 0.9615 1.8355 0.1135
1.7765 3.2975 1.1735 2.7525 2.3735 0.1665 0.4155 1.2405 0.3315 3.2015 1.1705 0.1275 0.2955 0.4205 0.7985
2.4835 1.0145 1.9875 0.0775 0.1825 0.0855 2.8335 2.0145 1.8325 1.0225 1.7395 3.6965 0.2985
"""
SAME = "0010101001101010000011010011110101110111110"


def scored(features, centres, labels, margin, scale=64, dtype=torch.float64):
    """The loss and both gradients, from two micro-batches."""
    task = Bench(TINY_FACES | {"recognize.margin": margin, "recognize.scale": scale}).assembly.task
    centres, features = (torch.tensor(values, dtype=dtype) for values in (centres, features))
    centers = replace(task.centers, width=3, initial=lambda classes: centres[classes])
    stored = CenterTable(centers, range(len(centres)), Optimizer(), Centers(), torch.device("cpu"), dtype)
    split, labels = SplitSoftmax(centers, stored, None, 0, torch.tensor(labels)), torch.tensor(labels)
    parts = zip(features.requires_grad_().chunk(2), labels.chunk(2), strict=True)
    loss = torch.cat([split.score(*part)[0] for part in parts]).mean()
    loss.backward()
    return loss.item(), features.grad, torch.cat([split.gradient(part, centres[part]) for part in stored.slices()])


@pytest.mark.parametrize("keeps_cosines", [True, False])
@pytest.mark.parametrize("case", ORACLE, ids=["arcface", "cosface", "sphereface", "combined", "past pi"])
def test_loss_and_gradients_are_plscs(case, keeps_cosines, monkeypatch):
    monkeypatch.setitem(table._VALUES_AT_ONCE, "cpu", 6)
    monkeypatch.setattr(softmax, "MOST_COSINES_KEPT", 100 * keeps_cosines)
    margin, scale, features, *expected = case
    loss, of_features, of_centres = scored(features, CENTRES, [0, 3, 1, 4], margin, scale)
    assert [loss, of_features[0].tolist(), of_centres[3].tolist()] == [pytest.approx(e, abs=2e-6) for e in expected]


@pytest.mark.parametrize("margin", ["arcface", "cosface", "sphereface"])
def test_gradients_are_finite_at_cosines_of_one_and_for_zeros(margin):
    features, centres = [[2, 0, 0], [-2, 0, 0], [0, 0, 0], [0, 1, 0]], [[1, 0, 0], [0, 0, 0], [0, 3, 0]]
    loss, *gradients = scored(features, centres, [0, 0, 2, 1], margin, dtype=torch.float32)
    assert np.isfinite(loss)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@given(st.integers(5, 300), st.floats(0.01, 1), st.integers(1, 5), st.integers(0, 99), st.data())
def test_the_sample_is_the_same_however_the_classes_are_split(classes, ratio, ranks, step, data):
    labels = torch.tensor(data.draw(st.lists(st.integers(0, classes - 1), min_size=1, max_size=12)))
    whole = sampled_classes(0, classes, ratio, step, labels, range(classes)).tolist()
    parts = [sampled_classes(0, classes, ratio, step, labels, own_classes(classes, r, ranks)) for r in range(ranks)]
    assert torch.cat(parts).tolist() == whole == sorted(set(whole))
    assert set(labels.tolist()) <= set(whole) <= set(range(classes))
    assert len(whole) == max(int(ratio * classes + 1e-9), len(labels.unique()))


def test_every_absent_class_is_as_likely_as_any_other():
    samples = [sampled_classes(0, 20, 0.7, step, torch.tensor([3, 4]), range(20)) for step in range(3000)]
    shares = torch.cat(samples).bincount() / 3000
    assert shares.tolist() == pytest.approx([1 if label in (3, 4) else 12 / 18 for label in range(20)], abs=0.03)


def test_first_values_do_not_depend_on_the_split():
    whole = initial_centers(0, 16, range(700))
    assert torch.equal(initial_centers(0, 16, range(250, 600)), whole[250:600])
    assert (whole.std().item(), len(whole.unique(dim=0))) == (pytest.approx(0.01, rel=0.03), 700)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_only_sampled_rows_move_unless_the_update_is_dense(optimizer, dense):
    settings = {"recognize.classes": 100, "recognize.sample_ratio": 0.2, "recognize.dense_update": dense}
    bench = Bench(TINY_FACES | settings | {"optimizer": {"name": optimizer, "weight_decay": 1.0}})
    tensors, batch = bench.executor.centers.table.tensors, bench.batch(1)
    bench.change(0)
    before = {key: tensor.clone() for key, tensor in tensors.items()}
    pending = bench.executor.backward(batch)
    assert all(torch.equal(tensors[key], before[key]) for key in tensors)
    bench.executor.apply(pending)
    moved = torch.stack([(tensors[key] != before[key]).any(1) for key in tensors]).any(0).nonzero().flatten()
    assert torch.equal(
        moved, torch.arange(100) if dense else bench.assembly.task.centers.sample(1, batch.labels, range(100))
    )


@pytest.mark.parametrize("reads", [True, False])
def test_an_update_that_is_not_finite_moves_no_centre(reads):
    bench = Bench(
        TINY_FACES | {"recognize.classes": 40, "recognize.sample_ratio": 0.5, "execution.centers.precision": "bf16"}
    )
    bench.executor.reads_each_step, tensors = reads, bench.executor.centers.table.tensors
    bench.change(0)
    before = {key: tensor.clone() for key, tensor in tensors.items()}
    bench.network.fc.weight.register_hook(lambda gradient: gradient * torch.inf)
    bench.change(1)
    assert all(torch.equal(tensors[key], before[key]) for key in tensors)


def test_half_precision_storage_keeps_updates_far_below_its_last_digit():
    stored = Bench(
        TINY_FACES | {"recognize.embedding_size": 256, "execution.centers.precision": "bf16"}
    ).executor.centers.table
    stored.tensors["weight"][:2] = torch.tensor([[1.0], [-1.0]])
    for step in range(500):
        stored.write(
            "weight", slice(2), stored.read("weight", slice(2)) + 2e-4, stored.rounding_noise(0, step, "weight")
        )
    assert stored.tensors["weight"][:2].float().mean(1).tolist() == pytest.approx([1.1, -0.9], abs=0.006)


def test_verification_is_plscs():
    accuracies = fold_accuracies(np.array(DISTANCES.split(), float), np.array(list(SAME)) == "1")
    assert (accuracies.mean(), accuracies.std()) == pytest.approx((0.835, 0.2646223724479848))


def test_a_sorted_list_gets_folds_with_both_kinds():
    same = np.arange(100) < 50
    assert (is_sorted(same), is_sorted(np.tile(same[::5], 10))) == (True, False)
    assert fold_accuracies(np.full(100, 1.0), same).tolist() == [0.5] * 10  # consecutive folds would each score 0


@given(st.integers(0, 99), st.sampled_from([0.01, 0.1, 0.35]))
def test_the_true_accept_rate_is_the_best_within_the_false_accept_rate(seed, far):
    same = np.arange(300) % 3 == 0
    distances = (np.random.RandomState(seed).rand(300) + ~same * 0.4).round(2)
    rates = [((distances[same] < t).mean(), (distances[~same] < t).mean()) for t in distances]
    assert Roc.of(distances, same).true_accept_rate(far) == max(tar for tar, accepted in rates if accepted <= far)


def test_the_threshold_lies_midway_and_rank1_leaves_each_probe_out():
    assert best_cosine(np.array([0.395, 1.205]), np.array([True, False])) == pytest.approx(0.6)
    angles = torch.tensor([0.0, 0.1, 1.0, 2.0, 1.2])
    for near in (angles, 1 + angles * 1e-5):  # the second as an untrained network gives them
        assert rank1(torch.stack([near.cos(), near.sin()], 1), torch.tensor([0, 0, 1, 1, 2])) == 0.5


@pytest.mark.parametrize(
    ("name", "count"),
    [("18", 24_025_600), ("34", 34_139_328), ("50", 43_590_848), ("100", 65_156_160), ("200", 118_833_920)],
)
def test_iresnets_have_the_published_sizes_and_insightfaces_names(name, count):
    with torch.device("meta"):
        network = timm.create_model(f"iresnet{name}")
    assert sum(weight.numel() for weight in network.parameters()) == count
    assert network.state_dict().keys() >= {
        "prelu.weight",
        "layer1.0.downsample.1.bias",
        "layer4.1.bn3.weight",
        "fc.bias",
    }
    assert [name for name, weight in network.named_parameters() if not weight.requires_grad] == ["features.weight"]
