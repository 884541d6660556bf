"""Temperature scaling: one divisor for the logits, at which the mean score is the share of right answers.

Likelihood would do as well on many images. On a few dozen it hangs on one or two mistakes, and without any it has no
optimum. This needs only their scores, and takes the accuracy from wherever that is known best.
"""

import math

from torch import Tensor

from parfocal.training.estimate.measurement import Estimate

_LOWEST, _HIGHEST, _HALVINGS = 0.05, 20.0, 20
_HEAD_AFTER_TUNING = 30
"""Fine-tuning starts from the fitted head and has its loss, so the head's temperature counts as so many images."""


def matching_temperature(logits: Tensor, truth: Tensor, activation: str, expected: Estimate | None = None) -> float:
    """`truth` has a flag for each label. Under a sigmoid each class is an answer of its own."""
    logits, is_softmax = logits.double().nan_to_num(0, 0, 0), activation == "softmax"
    are_right = truth.gather(1, logits.argmax(1, keepdim=True)) if is_softmax else (logits > 0) == truth
    share, count = float(are_right.double().mean()), are_right.numel()
    if expected is not None and is_softmax and expected.metric == "top1":
        share, count = expected.value, expected.samples
    wanted, low, high = (share * count + 0.5) / (count + 1), _LOWEST, _HIGHEST  # no few images prove certainty
    for _ in range(_HALVINGS):
        scaled = logits / (middle := math.sqrt(low * high))
        scores = scaled.softmax(1).amax(1) if is_softmax else scaled.abs().sigmoid()
        low, high = (middle, high) if scores.mean() > wanted else (low, middle)
    return math.sqrt(low * high)


def pooled_temperature(own: float | None, images: int, of_head: float | None, *, is_tuned: bool) -> float | None:
    """`own` is from so many validation `images`, and `of_head` from cross-validating the fitted head."""
    if own is None or of_head is None:
        return own if is_tuned or of_head is None else of_head
    weight = _HEAD_AFTER_TUNING / (_HEAD_AFTER_TUNING + images) if is_tuned else 1
    return float(of_head**weight * own ** (1 - weight))
