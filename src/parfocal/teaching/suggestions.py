"""Which images to label next: those that stand for the most of what the teacher doubts and no label is near."""

import torch
from torch import Tensor
from torch.nn import functional


def worth_labelling(candidates: Tensor, labelled: Tensor, doubt: Tensor, count: int) -> list[int]:
    """Greedy facility location on the embeddings, so that no two suggestions are alike. The best is first."""
    if not len(candidates):
        return []
    centre = candidates.mean(0)
    candidates, labelled = (functional.normalize(one - centre) for one in (candidates, labelled))
    cosines = candidates @ candidates.T
    covered = (candidates @ labelled.T).amax(1) if len(labelled) else torch.full((len(candidates),), -1.0)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (cosines - covered).clamp_min_(0) @ doubt
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(cosines[chosen[-1]])
    return chosen
