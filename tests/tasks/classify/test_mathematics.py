import numpy as np
import pytest
import torch
from torch.nn import functional

from parfocal import BadInputError
from parfocal.core.contracts import Batch
from parfocal.tasks.classify.config import Classify
from parfocal.tasks.classify.losses import ClassificationLoss
from parfocal.tasks.classify.metrics import ClassifierScoring
from parfocal.tasks.common.linear_head import Embedded, fit_linear_head

from support import TINY_CNN, Bench

LOGITS = torch.tensor([[1.76, 0.4, 0.98, 2.24, 1.87], [-0.98, 0.95, -0.15, -0.1, 0.41], [0.14, 1.45, 0.76, 0.12, 0.44]])
LABELS = torch.tensor([1, 4, 0])


def losses(counts=(1, 1, 1, 1, 1), **settings):
    loss = ClassificationLoss(Classify(**{"label_smoothing": 0} | settings), list("abcde"), np.array(counts))
    return loss(LOGITS, functional.one_hot(LABELS, 5).float())


@pytest.mark.parametrize(
    ("term", "published"),
    [
        ({}, 2.1525836),
        ({"smoothing": 0.1}, 2.1156499),
        ({"weight": 0.5}, 1.0762918),
        ({"smoothing": 0.1 / 1.1}, 2.1190078),
        ({"smoothing": 0.1, "smoothing_mode": "floor"}, 2.8289502),
        ({"name": "sigmoid"}, 5.5256829),
        ({"name": "sigmoid", "smoothing": 0.1, "smoothing_mode": "floor"}, 5.2143493),
        ({"name": "sigmoid", "smoothing": 0.1, "over_classes": "mean"}, 1.0977498),
        ({"name": "sigmoid", "smoothing": 0.1, "smoothing_mode": "symmetric", "over_classes": "mean"}, 1.0492033),
    ],
)
def test_losses_match_those_of_mmpretrain_and_plsc(term, published):
    assert float(losses(loss=term).mean()) == pytest.approx(published, abs=1e-5)


def test_a_weighted_sum_with_the_users_own_loss():
    own = {"name": "support.user_code:squared_error", "weight": 0.25, "args": {"scale": 2}}
    squared = functional.mse_loss(LOGITS, functional.one_hot(LABELS, 5).float(), reduction="none").sum(1)
    expected = functional.cross_entropy(LOGITS, LABELS, reduction="none") + 0.5 * squared
    torch.testing.assert_close(losses(loss=["cross_entropy", own]), expected)


@pytest.mark.parametrize(
    ("setting", "weights"),
    [([1, 2, 3, 4, 5], [1, 2, 3, 4, 5]), ({"b": 3}, [1, 3, 1, 1, 1]), ("balanced", [4, 2, 1, 0.5, 0.8])],
)
def test_class_weights_match_pytorch(setting, weights):
    expected = functional.cross_entropy(LOGITS, LABELS, torch.tensor(weights).float(), reduction="none")
    torch.testing.assert_close(losses((1, 2, 4, 8, 5), class_weights=setting), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_weights": [1, 2]}, "2 weights for 5 classes"),
        ({"class_weights": {"z": 2}}, "'z' is no class"),
        ({"loss": "support.user_code:mean_loss"}, "one loss per sample"),
        ({"loss": "support.user_code:squared"}, "Did you mean 'squared_error'"),
    ],
)
def test_wrong_loss_settings_are_refused(settings, message):
    with pytest.raises(BadInputError, match=message):
        losses(**settings)


class Replay:
    def __init__(self, logits, labels):
        self.parts = list(zip(logits.split(7), labels.split(7), strict=True))

    def outputs(self, images, title):
        return ((logits, Batch((), labels, labels)) for logits, labels in self.parts)

    def gather(self, value):
        return [value]


def test_metrics_match_a_naive_count():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(50, 6, generator=generator), torch.randint(5, (50,), generator=generator)
    scores = ClassifierScoring(list("abcdef"), [3, 10], "softmax")(Replay(logits, labels), range(50), "")
    predicted = logits.argmax(1)
    recalls = [float((predicted[labels == label] == label).float().mean()) for label in range(5)]
    in_top3 = (logits.topk(3).indices == labels[:, None]).any(1)
    expected = {
        "top1": (predicted == labels).sum() / 50,
        "top3": in_top3.sum() / 50,
        "top10": 1,
        "mean_recall": np.mean(recalls),
    }
    assert scores.metrics == pytest.approx({name: float(value) for name, value in expected.items()})
    assert scores.loss == pytest.approx(float(functional.cross_entropy(logits, labels)))
    assert list(scores.details["per_class"]) == list("abcde")
    assert scores.details["per_class"]["c"]["precision"] == pytest.approx(
        float((labels[predicted == 2] == 2).float().mean())
    )


@pytest.mark.parametrize(("value", "top1"), [(0.0, 0.25), (torch.nan, 0)])
def test_a_network_that_says_nothing_earns_nothing(value, top1):
    scores = ClassifierScoring(list("abcd"), [1], "softmax")(
        Replay(torch.full((4, 4), value), torch.arange(4)), range(4), ""
    )
    assert (scores.metrics["top1"], scores.metrics["mean_recall"]) == (top1, top1)


@pytest.mark.parametrize("partner", ["reversed", "shuffled"])
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_labels_are_mixed_as_the_pixels_are_and_within_groups(kind, partner):
    settings = {f"augment.{kind}": 1.0, "augment.mix_partner": partner, "train.norm_batch": 4}
    task = Bench(TINY_CNN | settings | {"classify.label_smoothing": 0}).assembly.task
    shades = torch.arange(8) * 30
    images = shades.to(torch.uint8).view(8, 1, 1, 1).expand(8, 3, 16, 16)
    own_shares = []
    for step in range(6):
        batch, logits = Batch((images,), torch.arange(8), torch.arange(8), step), torch.zeros(8, 10, requires_grad=True)
        task.loss([logits], batch, range(8)).total.backward()
        targets = (0.1 - logits.grad)[:, :8]  # the gradient of cross-entropy is softmax less the target
        mean_shades = (task.inputs(batch, range(8))[0].mean((1, 2, 3)) + 1) * 127.5
        torch.testing.assert_close(mean_shades, targets @ shades.float(), atol=1e-2, rtol=0)
        assert targets[:4, 4:].abs().max() < 1e-6
        assert targets[4:, :4].abs().max() < 1e-6
        own_shares.append(round(float(targets.diagonal().mean()), 4))
    assert len(set(own_shares)) > 3


@pytest.mark.parametrize("with_bias", [True, False])
def test_the_fitted_head_comes_close_to_the_best_possible(with_bias):
    generator = torch.Generator().manual_seed(0)
    centres, labels = torch.randn(4, 12, generator=generator) * 0.6, torch.arange(3000) % 4
    shift = 5.0 * with_bias
    features = (centres[labels] + torch.randn(3000, 12, generator=generator) + shift) * 40
    loss = lambda logits, targets: functional.cross_entropy(logits, targets, reduction="none")  # noqa: E731
    images = Embedded(features[:600], torch.eye(4)[labels[:600]] > 0, labels[:600].numpy(), np.arange(600))
    weight, bias = fit_linear_head(images, loss, seed=0, with_bias=with_bias)
    ideal = functional.cross_entropy(-torch.cdist(features[600:] / 40 - shift, centres).square() / 2, labels[600:])
    assert functional.cross_entropy(functional.linear(features[600:], weight, bias), labels[600:]) < ideal + 0.1
    assert bool(bias.any()) == with_bias
