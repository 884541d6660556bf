"""KoLeo, which spreads the features of a group of samples by pushing each from its nearest neighbour."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

_EPSILON = 1e-8


def koleo_loss(vectors: Tensor) -> Tensor:
    """From the unit vectors of one group: the mean of −log(distance to the nearest other)."""
    with torch.no_grad():
        # Cosines would not tell the nearest among features as alike as a new network's.
        apart = torch.cdist(vectors, vectors, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = apart.fill_diagonal_(torch.inf).argmin(1)
    distances: Tensor = torch.linalg.vector_norm(vectors - vectors[nearest], dim=1)
    return -(distances + _EPSILON).log().mean()


class KoLeo(_BatchNorm):
    """A statistic of a batch, as BatchNorm's are. Being one, it gets one view of one group on every layout."""

    def __init__(self, group: int) -> None:
        super().__init__(group, affine=False, track_running_stats=False)
        self._group = group

    def forward(self, tagged: Tensor) -> Tensor:
        """Each row is a sample's features and then its place in the group. Each gets the group's loss."""
        vectors = functional.normalize(tagged[:, :-1].to(torch.promote_types(tagged.dtype, torch.float32)))
        if len(vectors) != self._group:
            own = vectors.new_zeros(self._group, vectors.shape[1]).index_add(0, tagged[:, -1].long(), vectors)
            # Each replica computes the whole loss, and gives its own samples their whole gradient.
            vectors = _gathered(own.detach()) + (own - own.detach()) * (self._group / len(vectors))
        return koleo_loss(vectors).expand(len(tagged))


def _gathered(own: Tensor) -> Tensor:
    """A group's unit vectors, where each replica has some of them and zeros for the rest.

    Those replicas share BatchNorm's mean, and in the mean of such tables each row keeps its direction.
    """
    mean, variance = own.new_zeros(2, own.numel()).unbind()
    functional.batch_norm(own.flatten().repeat(2, 1), mean, variance, training=True, momentum=1.0)
    return functional.normalize(mean.view_as(own))
