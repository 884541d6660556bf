"""The DINO task."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from parfocal.config.durations import Clock
from parfocal.core.contracts import Batch, EmaModel, Images, Loss, Pass, Runner, Scores, Task, Tensors, first_tensor
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.freeze import batch_norms
from parfocal.tasks.dino.collapse import CollapseWatch, collapse_metrics, teacher_sums
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.knn import KnnScoring
from parfocal.tasks.dino.loss import cross_view_loss, teacher_momentum, teacher_temperature
from parfocal.tasks.dino.network import Projection, Prototypes, is_added

TEACHER = "teacher"
_STEPS_TO_SETTLE = 200


class SelfDistillation(Task):
    def __init__(
        self,
        recipe: DinoRecipe,
        network: nn.Module,
        preprocessing: Preprocessing,
        local_size: tuple[int, int],
        clock: Clock,
    ) -> None:
        """`network` has its head."""
        self._settings, self._clock = recipe.dino, clock
        self._normalize = Normalizer(preprocessing)
        locals_ = [Pass(views=count, first_view=2)] if (count := recipe.dino.views.local_crops) else []
        self.passes = (Pass(views=2), *locals_, Pass(TEACHER, views=2))
        self._shapes = [
            (2, preprocessing.shape),
            *[(count, (preprocessing.channels, *local_size))] * len(locals_),
            (2, preprocessing.shape),
        ]
        self._backbone = [name for name, _ in network.named_parameters() if not is_added(name)]
        heads = {name: part for name, part in network.named_modules() if isinstance(part, Projection | Prototypes)}
        self._last_layers = [
            name
            for layer, part in heads.items()
            if isinstance(part, Prototypes)
            for name, _ in part.named_parameters(layer)
        ]
        settled = max(_STEPS_TO_SETTLE, clock.steps(recipe.schedule.warmup), clock.steps(recipe.dino.head.freeze))
        self._watch = CollapseWatch(settled)

        self.network = network
        # The teacher has no dropout or stochastic depth, but takes BatchNorm statistics from its own batches.
        training = (*heads, *batch_norms(network))
        self.ema_models = {TEACHER: EmaModel(partial(teacher_momentum, recipe.dino, clock), "own", training)}
        self.candidates, self.metric = (TEACHER,), "knn_top1"
        self.state = {"center": torch.zeros(recipe.dino.head.outputs)}

    def example_inputs(self, samples: int) -> Sequence[Tensors]:
        return [torch.zeros(samples * views, *shape) for views, shape in self._shapes]

    def inputs(self, batch: Batch, rows: range) -> Sequence[Tensors]:
        views = [view[batch.local(rows)] for view in batch.images]
        global_views = self._normalize(torch.cat(views[:2]))
        return (global_views, *([self._normalize(torch.cat(views[2:]))] if views[2:] else []), global_views)

    def loss(self, outputs: Sequence[Tensors], batch: Batch, rows: range) -> Loss:
        global_views, *local_views, teacher = (first_tensor(output).unflatten(0, (-1, len(rows))) for output in outputs)
        targets = self._targets(teacher, self.state["center"], batch.step)
        losses = cross_view_loss(
            global_views, next(iter(local_views), None), targets, self._settings.student_temperature
        )
        return Loss(losses.sum(), teacher_sums(teacher, targets))

    def next_state(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {"center": means["teacher_outputs"].lerp(self.state["center"], self._settings.center_momentum)}

    def figures(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {"loss": means["loss"], **collapse_metrics(means, self._settings.head.bottleneck)}

    def warnings(self, step: int, figures: Mapping[str, float]) -> Sequence[str]:
        return self._watch.warnings(step, figures)

    def frozen(self, step: int) -> Sequence[str]:
        parts = (self._backbone, self._settings.freeze_backbone), (self._last_layers, self._settings.head.freeze)
        return [name for names, until in parts if step < self._clock.steps(until) for name in names]

    def is_deployed(self, name: str) -> bool:
        return not is_added(name)

    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        return KnnScoring(self._settings.knn)(runner, images, title)

    def _targets(self, teacher: Tensor, center: Tensor, step: int) -> Tensor:
        return (teacher - center).div_(teacher_temperature(self._settings, self._clock, step)).softmax(2)
