"""Quantization-aware training: any task, with a network that rounds as its integer version will."""

from collections.abc import Callable, Sequence

from torch import nn

from parfocal.config.durations import Clock
from parfocal.config.sections.fields import decided
from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.contracts import Runner, Task
from parfocal.core.patterns import is_inside
from parfocal.core.wrapped_task import WrappedTask
from parfocal.models.freeze import batch_norms, freeze_statistics
from parfocal.models.layers.running_means import RunningMean
from parfocal.quantization.simulation import Simulation, simulation_of


class QuantizationAware(WrappedTask):
    def __init__(self, task: Task, simulation: Simulation, clock: Clock, *, from_scratch: bool) -> None:
        super().__init__(task)
        self._simulation, self._from_scratch = simulation, from_scratch
        self._settings = settings = simulation.settings.training
        self._norms_freeze_at = clock.steps(decided(settings.freeze_norms))
        self._ranges_freeze_at = clock.steps(decided(settings.freeze_ranges))
        self._gains = [name for name, _ in task.network.named_parameters() if is_inside(name, QUANTIZERS)]
        layers = simulation.plan.layers.values()
        self.joined_modules = [(one.operation.site.module, one.norm.site.module) for one in layers if one.norm]

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        with self._simulation.suspended():
            return super().prepare(runner_for)

    def adjust(self, network: nn.Module, step: int) -> None:
        for norm in batch_norms(network).values() if step >= self._norms_freeze_at else ():
            freeze_statistics(norm)
        simulation = simulation_of(network)
        simulation.remember_statistics()
        # An untrained network's first ranges say nothing, so they are soon forgotten.
        share = max(self._settings.range_momentum, self._from_scratch / (step + 1))
        for mean in simulation.modules():
            if isinstance(mean, RunningMean):
                mean.share = 0.0 if self._gains or step >= self._ranges_freeze_at else share

    def frozen(self, step: int) -> Sequence[str]:
        return self._gains if step >= self._ranges_freeze_at else ()
