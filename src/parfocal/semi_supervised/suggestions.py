"""Which images to label next: those that stand for the most others that no labelled image is like.

While labels are few, that gains more than labelling what the teacher is least sure of, which is often an odd image.
"""

from torch import Tensor
from torch.nn import functional


def worth_labelling(candidates: Tensor, labelled: Tensor, count: int) -> list[int]:
    """Greedy facility location on the embeddings, so that no two suggestions are alike. The best is first."""
    if not len(candidates):
        return []
    centre = candidates.mean(0)
    candidates, labelled = (functional.normalize(one - centre) for one in (candidates, labelled))
    cosines = candidates @ candidates.T
    covered = (candidates @ labelled.T).amax(1)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (cosines - covered).clamp_min_(0).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(cosines[chosen[-1]])
    return chosen
