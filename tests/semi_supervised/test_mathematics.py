import numpy as np
import pytest
import torch
from torch.nn import functional

from parfocal.config.recipe import Evaluate
from parfocal.data.dataset import Dataset
from parfocal.semi_supervised.suggestions import worth_labelling
from parfocal.tasks.classify.teacher.mixture import Mixture, mixture_head

from support import TINY_CNN, Bench


def clouds(count, seed):
    """Three classes that differ a little along two directions, and images that differ much along ten others."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    signal = torch.tensor([[0.0, 0], [3, 0], [0, 3]])[labels] + 0.5 * torch.randn(count, 2, generator=random)
    return torch.cat([signal, 1.5 * torch.randn(count, 10, generator=random)], 1), labels


def fitted(features, labels, unlabelled):
    train = Dataset("", None, np.arange(len(labels)), labels.numpy(), ("a", "b", "c"))
    return mixture_head(train, features, unlabelled, Evaluate(), 0)


def test_the_mixture_is_that_of_a_naive_expectation_maximisation():
    (features, labels), (unlabelled, _) = clouds(9, 0), clouds(60, 1)
    head = 0.1 * torch.randn(3, 12, generator=torch.Generator().manual_seed(0)), torch.tensor([0.1, 0, -0.2])
    is_labelled = torch.arange(9) != 4
    points = torch.cat([features, unlabelled]).double().numpy()
    plain = logits = points @ head[0].double().numpy().T + head[1].numpy()
    weights = np.where(np.append(is_labelled, [False] * 60), 3, 1)
    for _ in range(10):
        shares = np.exp(logits - logits.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        shares[:9][is_labelled] = np.eye(3)[labels[is_labelled]]
        within = sum(np.cov(points.T, aweights=own, ddof=0) * own.mean() for own in shares.T)
        inverse = np.linalg.inv(0.9 * within + 0.1 * np.trace(within) / 12 * np.eye(12))
        apart = [points - np.average(points, 0, own * weights) for own in shares.T]
        logits = plain - np.stack([np.einsum("ij,jk,ik->i", one, inverse, one) for one in apart], 1) / 2
    ours = Mixture(features, unlabelled, functional.one_hot(labels)).refined(head, is_labelled)
    ours = functional.linear(torch.from_numpy(points).float(), *ours)
    torch.testing.assert_close(
        ours.log_softmax(1), torch.from_numpy(logits).log_softmax(1).float(), atol=1e-3, rtol=1e-3
    )


def test_unlabelled_features_mend_a_head_from_few_labels():
    (features, labels), (unlabelled, _), (new, truth) = clouds(18, 0), clouds(600, 1), clouds(600, 2)
    head = fitted(features, labels, unlabelled)
    nearest_mean = torch.cdist(new, torch.stack([features[labels == one].mean(0) for one in range(3)])).argmin(1)
    right = functional.linear(new, head.weight, head.bias).argmax(1) == truth
    assert right.float().mean() > 0.98 > 0.9 > (nearest_mean == truth).float().mean()


def test_a_mixture_that_gets_fewer_labels_right_is_not_taken(monkeypatch):
    monkeypatch.setattr(Mixture, "refined", lambda _, head, __: tuple(one.roll(1, 0) for one in head))
    assert fitted(*clouds(18, 0), clouds(60, 1)[0]) is None


def test_suggestions_go_to_large_clusters_without_a_label_and_to_each_once():
    sizes, centres = torch.tensor([40, 30, 20, 50, 1]), 5 * torch.eye(5)
    cluster = torch.arange(5).repeat_interleave(sizes)
    candidates = centres[cluster] + 0.05 * torch.randn(len(cluster), 5, generator=torch.Generator().manual_seed(0))
    assert cluster[worth_labelling(candidates, centres[:1], 4)].tolist() == [3, 1, 2, 4]


def test_a_step_on_soft_labels_is_the_cross_entropy_against_them(photos):
    bench = Bench(TINY_CNN | {"data.unlabelled": str(photos), "classify.label_smoothing": 0})
    task, random = bench.assembly.task, torch.Generator().manual_seed(0)
    task.train_targets.copy_(torch.randn(task.train_targets.shape, generator=random).softmax(1))
    batch, logits = bench.batch(0), torch.randn(8, 10, generator=random)
    expected = functional.cross_entropy(logits, task.train_targets[batch.indices], reduction="sum")
    assert float(task.loss([logits], batch, range(8)).total) == pytest.approx(float(expected), rel=1e-5)
