"""A statistic that moves once per step, toward its mean over all the step's samples."""

from torch import Tensor, nn


class RunningMean(nn.Module):
    """A pass only adds to the sums. Whoever makes the step opens them, reduces them and moves `value`."""

    value: Tensor

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", start)
        self.share = 0.0
        """How much of the way the present step moves."""
        self.total: Tensor | None = None
        self.count = 0

    @property
    def is_collecting(self) -> bool:
        return self.total is not None

    def add(self, rows: Tensor) -> None:
        self.total, self.count = self.total + rows.sum(0), self.count + len(rows)  # type: ignore[operator]


def moving_means(network: nn.Module) -> list[RunningMean]:
    return [module for module in network.modules() if isinstance(module, RunningMean) and module.share]
