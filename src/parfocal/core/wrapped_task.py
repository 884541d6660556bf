"""The base of a task that changes some of another."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from torch import Tensor, nn

from parfocal.core.contracts import Batch, Images, Input, Loss, Output, Runner, Scores, Task


class WrappedTask(Task[Input, Output]):
    """Does what `inner` does. Override what should differ."""

    def __init__(self, inner: Task) -> None:
        self.inner = inner
        self.network, self.ema_models, self.passes = inner.network, inner.ema_models, inner.passes
        self.candidates, self.metric, self.centers = inner.candidates, inner.metric, inner.centers
        self.metric_info, self.train_targets = {**inner.metric_info, **self.metric_info}, inner.train_targets
        self.sample_group, self.joined_modules = inner.sample_group, inner.joined_modules
        self.repeats_inputs, self.loss_reads_images = inner.repeats_inputs, inner.loss_reads_images
        self.fixed_networks = inner.fixed_networks

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), inner=copy.copy(self.inner))
        return twin

    @property
    def state(self) -> Mapping[str, Tensor]:
        return self.inner.state

    @state.setter
    def state(self, state: Mapping[str, Tensor]) -> None:
        self.inner.state = state

    def example_inputs(self, samples: int) -> Sequence[Input]:
        return self.inner.example_inputs(samples)

    def inputs(self, batch: Batch, rows: range) -> Sequence[Input]:
        return self.inner.inputs(batch, rows)

    def loss(self, outputs: Sequence[Output], batch: Batch, rows: range) -> Loss:
        return self.inner.loss(outputs, batch, rows)

    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        return self.inner.evaluate(runner, images, title)

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        worked = self.inner.prepare(runner_for)
        self.centers = self.inner.centers
        return worked

    def cross_validate(
        self, runner_for: Callable[[nn.Module], Runner], held_out: Images | None
    ) -> tuple[Scores, Tensor] | None:
        """A task that scores or starts in its own way is not what `inner` would cross-validate."""
        is_alike = all(getattr(type(self), name) is getattr(WrappedTask, name) for name in ("evaluate", "prepare"))
        return self.inner.cross_validate(runner_for, held_out) if is_alike else None

    def head_features(self) -> tuple[Images, Tensor] | None:
        """A task that starts in its own way may have changed the network since."""
        return self.inner.head_features() if type(self).prepare is WrappedTask.prepare else None

    def adjust(self, network: nn.Module, step: int) -> None:
        self.inner.adjust(network, step)

    def frozen(self, step: int) -> Sequence[str]:
        return self.inner.frozen(step)

    def next_state(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self.inner.next_state(means)

    def figures(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self.inner.figures(means)

    def warnings(self, step: int, figures: Mapping[str, float]) -> Sequence[str]:
        return self.inner.warnings(step, figures)

    def is_deployed(self, name: str) -> bool:
        return self.inner.is_deployed(name)
