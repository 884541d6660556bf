"""Classification losses, per sample."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from parfocal.core.callables import import_callable, names_code
from parfocal.core.errors import BadInputError, first_line, suggestion
from parfocal.data.dataset import Indices
from parfocal.tasks.classify.config import Classify, LossTerm


class ClassificationLoss:
    """The weighted sum of the recipe's losses: (logits, targets), both (samples, classes), to (samples,)."""

    def __init__(
        self, settings: Classify, classes: Sequence[str], counts: Indices, *, multi_label: bool = False
    ) -> None:
        self._settings, self._multi_label = settings, multi_label
        self._class_weights = _class_weights(settings, classes, counts)
        if self._class_weights is not None and not self._class_weights.any():
            raise BadInputError("classify.class_weights are all 0, so nothing would be learned.")
        self._own = {t.name: import_callable(t.name, "classify.loss") for t in settings.loss if names_code(t.name)}
        is_unweighted = self._own or any(term.name == "focal" for term in settings.loss)
        if multi_label and is_unweighted and self._class_weights is not None:
            raise BadInputError(
                "With several labels per image, classify.class_weights cannot act on your own loss, or the focal one."
            )
        for term in settings.loss:
            if term.name in (*self._own, "focal"):
                self._check(term, len(classes))

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._class_weights is not None:
            self._class_weights = self._class_weights.to(targets.device)
        terms = ((term.weight, self._term(term, logits, targets)) for term in self._settings.loss)
        losses = reduce(torch.add, (values if weight == 1 else weight * values for weight, values in terms))
        if self._class_weights is None or self._multi_label:
            return losses
        # By the sample's own class, before smoothing, and never renormalised within a batch: it must add up.
        return losses * (targets * self._class_weights).sum(1)

    def _term(self, term: LossTerm, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing = self._settings.label_smoothing if term.smoothing is None else term.smoothing
        kept = 1 - smoothing * (2 if term.smoothing_mode == "symmetric" else 1)
        targets = targets * kept + smoothing / (targets.shape[1] if term.smoothing_mode == "spread" else 1)
        if term.name == "cross_entropy":
            return -(targets * logits.log_softmax(1)).sum(1)
        if term.name == "sigmoid":
            weights = self._class_weights if self._multi_label else None
            by_class = functional.binary_cross_entropy_with_logits(
                logits, targets, reduction="none", pos_weight=weights
            )
        elif term.name == "focal":
            by_class = sigmoid_focal_loss(logits, targets, **term.args)
        else:
            return self._own[term.name](logits, targets, **term.args)  # type: ignore[no-any-return]
        return by_class.sum(1) if term.over_classes == "sum" else by_class.mean(1)

    def _check(self, term: LossTerm, classes: int) -> None:
        try:
            shape = tuple(self._term(term, torch.zeros(3, classes), torch.full((3, classes), 1 / classes)).shape)
        except Exception as error:
            raise BadInputError(f"classify.loss: {term.name}(logits, targets) fails: {first_line(error)}") from error
        if shape != (3,):
            raise BadInputError(f"classify.loss: {term.name} must return one loss per sample, but gave shape {shape}.")


def _class_weights(settings: Classify, classes: Sequence[str], counts: Indices) -> Tensor | None:
    weights = settings.class_weights
    if weights is None:
        return None
    if weights == "balanced":  # the mean weight over the training set is 1
        return torch.from_numpy(counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))).float()
    if isinstance(weights, dict):
        if unknown := next((name for name in weights if name not in classes), None):
            raise BadInputError(f"classify.class_weights: {unknown!r} is no class.{suggestion(unknown, classes)}")
        return torch.tensor([weights.get(name, 1.0) for name in classes])
    if len(weights) != len(classes):
        raise BadInputError(f"classify.class_weights has {len(weights)} weights for {len(classes)} classes.")
    return torch.tensor(weights)
