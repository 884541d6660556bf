"""Fitting a linear head on frozen features: to start a fine-tune from, or as a probe of the features."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from parfocal.data.splits import rank_within_class

PerSampleLoss = Callable[[Tensor, Tensor], Tensor]

_PRIOR_LOGIT_SPREADS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""Strengths of the penalty, strongest first, as the standard deviation of the logits that each one expects."""
_SPREAD_WITHOUT_CHECK = 4.0
_CHECK_ONE_IN = 5
_ITERATIONS = 60


def fit_linear_head(
    features: Tensor,
    labels: Tensor,
    classes: int,
    loss: PerSampleLoss,
    seed: int,
    *,
    with_bias: bool,
    targets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The (classes, width) weight and the bias that minimise the loss under an L2 penalty.

    The penalty is chosen on a fifth of these same training images, so no validation image has a say.
    With `targets`, (samples, classes), `labels` only stratify that fifth.
    """
    centre = features.mean(0) if with_bias else features.new_zeros(features.shape[1])
    length = (features - centre).square().sum(1).mean().sqrt().clamp_min(1e-12)
    scaled = (features - centre) / length
    targets = (functional.one_hot(labels, classes) if targets is None else targets).to(features.dtype)
    rank = torch.from_numpy(rank_within_class(labels.cpu().numpy(), seed, "head")).to(labels.device)
    held = rank % _CHECK_ONE_IN == _CHECK_ONE_IN - 1

    head = (features.new_zeros(classes, features.shape[1]), features.new_zeros(classes))
    spread, lowest = _SPREAD_WITHOUT_CHECK, torch.inf
    for candidate in _PRIOR_LOGIT_SPREADS if held.any() else ():
        fitted = _minimise(head, scaled[~held], targets[~held], loss, candidate, with_bias)
        held_loss = float(loss(functional.linear(scaled[held], *fitted), targets[held]).mean())
        if held_loss >= lowest:
            break
        head, spread, lowest = fitted, candidate, held_loss
    weight, bias = _minimise(head, scaled, targets, loss, spread, with_bias)
    return weight / length, bias - weight @ centre / length


def _minimise(
    start: tuple[Tensor, Tensor], features: Tensor, targets: Tensor, loss: PerSampleLoss, spread: float, with_bias: bool
) -> tuple[Tensor, Tensor]:
    weight, bias = start[0].clone().requires_grad_(), start[1].clone().requires_grad_(with_bias)
    optimizer = torch.optim.LBFGS(
        [weight, bias] if with_bias else [weight], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = weight.square().sum() / (2 * spread**2)
        value = (loss(functional.linear(features, weight, bias), targets).sum() + penalty) / len(features)
        value.backward()
        return value.detach()

    optimizer.step(objective)
    return weight.detach(), bias.detach()
