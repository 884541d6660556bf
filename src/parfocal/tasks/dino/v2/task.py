"""Version 2 of the task: DINO's loss, iBOT's on masked patches, and KoLeo."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from parfocal.config.durations import Clock
from parfocal.config.sections.fields import decided
from parfocal.core.contracts import Batch, Loss, Pass, Tensors, first_tensor
from parfocal.core.system.transfers import upload
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.loss import patch_loss
from parfocal.tasks.dino.task import TEACHER, SelfDistillation
from parfocal.tasks.dino.v2.masks import PatchMasks


class MaskedSelfDistillation(SelfDistillation):
    """The masked global crop and the whole one are passes of their own, as only the first needs outputs for patches."""

    def __init__(
        self,
        recipe: DinoRecipe,
        network: nn.Module,
        preprocessing: Preprocessing,
        local_size: tuple[int, int],
        clock: Clock,
        masks: PatchMasks,
    ) -> None:
        super().__init__(recipe, network, preprocessing, local_size, clock)
        self._masks, self._group = masks, decided(recipe.train.norm_batch)
        locals_ = self.passes[1:-1]
        self.passes = (Pass(), Pass(first_view=1), *locals_, Pass(TEACHER), Pass(TEACHER, first_view=1))
        self.state = {**self.state, "patch_center": torch.zeros(recipe.dino.head.outputs)}

    def example_inputs(self, samples: int) -> Sequence[Tensors]:
        global_views, *local_views, _ = map(first_tensor, super().example_inputs(samples))
        masked, whole = global_views.chunk(2)
        patches = torch.zeros(samples, self._masks.slots, dtype=torch.int64)
        return self._by_pass(masked, whole, local_views, patches, torch.zeros(samples, 1))

    def inputs(self, batch: Batch, rows: range) -> Sequence[Tensors]:
        first, second, *others = (view[batch.local(rows)] for view in batch.images)
        is_second = upload(self._masks.crops(batch.step, rows), first.device).view(-1, 1, 1, 1)
        masked, whole = (
            self._normalize(view) for view in (second.where(is_second, first), first.where(is_second, second))
        )
        local_views = [self._normalize(torch.cat(others))] if others else []
        patches = upload(self._masks.patches(batch.step, rows), first.device)
        places = torch.arange(rows.start, rows.stop, device=first.device)[:, None] % self._group
        return self._by_pass(masked, whole, local_views, patches, places.float())

    def loss(self, outputs: Sequence[Tensors], batch: Batch, rows: range) -> Loss:
        settings, images = self._settings, [first_tensor(output) for output in outputs]
        dino = super().loss([torch.cat(images[:2]), *images[2:-2], torch.cat(images[-2:])], batch, rows)
        masked, whole, teacher = (one if isinstance(one, Mapping) else {} for one in (*outputs[:2], outputs[-2]))
        counts = upload(self._masks.counts(batch.step, rows), images[0].device)
        is_counted = torch.arange(self._masks.slots, device=counts.device) < counts[:, None]  # (samples, slots)
        targets = self._targets(teacher["patches"], self.state["patch_center"], batch.step)
        # The mean is over both global crops, and the whole one adds nothing.
        ibot = patch_loss(masked["patches"], targets, is_counted, settings.student_temperature).sum() / 2
        total, terms = dino.total + settings.patch_weight * ibot, {"dino_loss": dino.total, "patch_loss": ibot}
        if settings.koleo_weight:
            terms["koleo_loss"] = (masked["koleo"] + whole["koleo"]).sum()
            total = total + settings.koleo_weight * terms["koleo_loss"]
        sums = {
            "patch_outputs": is_counted.flatten().to(targets.dtype) @ teacher["patches"].flatten(0, 1),
            "patches": counts.sum().to(targets.dtype),
        }
        return Loss(total, {**dino.statistics, **terms, **sums})

    def next_state(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        mean, momentum = means["patch_outputs"] / means["patches"], self._settings.center_momentum
        return {**super().next_state(means), "patch_center": mean.lerp(self.state["patch_center"], momentum)}

    def figures(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {**super().figures(means), **{name: mean for name, mean in means.items() if name.endswith("_loss")}}

    def _by_pass(
        self, masked: Tensor, whole: Tensor, local_views: Sequence[Tensor], patches: Tensor, places: Tensor
    ) -> Sequence[Tensors]:
        for_koleo = {"places": places} if self._settings.koleo_weight else {}
        student = {"images": masked, "masked": patches, **for_koleo}, {"images": whole, **for_koleo}
        return (*student, *local_views, {"images": masked, "patches": patches}, whole)
