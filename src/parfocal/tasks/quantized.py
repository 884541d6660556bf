"""Quantization-aware training: any task, with a network that rounds as its integer version will."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from parfocal.core.contracts import Batch, Images, Loss, Runner, Scores, Task
from parfocal.core.patterns import is_inside
from parfocal.models.description import QUANTIZERS
from parfocal.models.freezing import batch_norms, freeze_statistics
from parfocal.models.running_means import RunningMean
from parfocal.quant.simulation import Simulation, simulation_of
from parfocal.recipe.durations import Clock
from parfocal.recipe.fields import decided


class QuantizationAware(Task):
    def __init__(self, task: Task, simulation: Simulation, clock: Clock, *, from_scratch: bool) -> None:
        self._task, self._simulation, self._from_scratch = task, simulation, from_scratch
        self._settings = settings = simulation.settings.training
        self._norms_freeze_at = clock.updates(decided(settings.freeze_norms))
        self._ranges_freeze_at = clock.updates(decided(settings.freeze_ranges))
        self._gains = [name for name, _ in task.network.named_parameters() if is_inside(name, QUANTIZERS)]
        self.network, self.followers, self.passes, self.centers = (
            task.network,
            task.followers,
            task.passes,
            task.centers,
        )
        self.candidates, self.metric, self.sample_group = task.candidates, task.metric, task.sample_group
        layers = simulation.plan.layers.values()
        self.joined_modules = [(one.operation.site.module, one.norm.site.module) for one in layers if one.norm]

    def example_inputs(self, samples: int) -> Sequence[Tensor]:
        return self._task.example_inputs(samples)

    def inputs(self, batch: Batch, rows: range) -> Sequence[Tensor]:
        return self._task.inputs(batch, rows)

    def loss(self, outputs: Sequence[Tensor], batch: Batch, rows: range) -> Loss:
        return self._task.loss(outputs, batch, rows)

    def figures(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self._task.figures(means)

    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        return self._task.evaluate(runner, images, title)

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        with self._simulation.suspended():
            worked = self._task.prepare(runner_for)
        self.centers = self._task.centers
        return worked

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
