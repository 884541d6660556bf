"""Distillation: a classifier that also learns from a teacher's scores for the same augmented images."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.core.contracts import Batch, Loss, Runner
from parfocal.core.wrapped_task import WrappedTask
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.tasks.classify.config import Distill
from parfocal.tasks.classify.task import Classification

_LUMA = (0.299, 0.587, 0.114)


class TeacherNetwork(nn.Module):
    """From the student's input to the teacher's logits in `columns`, or without those to its embeddings."""

    def __init__(
        self, network: nn.Module, own: Preprocessing, students: Preprocessing, columns: Sequence[int] | None
    ) -> None:
        super().__init__()
        self.network, self._size = network.requires_grad_(False), own.size
        self.columns: Tensor | None
        self.mixing: Tensor
        self.offset: Tensor
        mixing = _channel_mixing(students, own) / torch.tensor(own.std)[:, None]
        offset = mixing @ torch.tensor(students.mean) - torch.tensor(own.mean) / torch.tensor(own.std)
        self.register_buffer("columns", None if columns is None else torch.tensor(columns))
        self.register_buffer("mixing", mixing * torch.tensor(students.std))
        self.register_buffer("offset", offset)

    def forward(self, images: Tensor) -> Tensor:
        images = functional.conv2d(images, self.mixing[..., None, None], self.offset)
        if images.shape[2:] != self._size:
            images = functional.interpolate(images, self._size, mode="bilinear", antialias=True)
        outputs: Sequence[Tensor] = self.network(images)
        return outputs[-1] if self.columns is None else outputs[0].index_select(1, self.columns)


def _channel_mixing(source: Preprocessing, target: Preprocessing) -> Tensor:
    """(target channels, source channels)."""
    mixing = torch.eye(source.channels)
    if source.channels != target.channels:
        mixing = torch.tensor([_LUMA]) if target.channels == 1 else torch.ones(3, 1)
    return mixing.flip([axis for axis, side in enumerate((target, source)) if side.channel_order == "bgr"])


def divergence(logits: Tensor, taught: Tensor, temperature: float, *, is_binary: bool) -> Tensor:
    """Kullback-Leibler's, per sample. Scaled by the squared temperature, which keeps the gradient's size."""
    own, taught = logits / temperature, taught / temperature
    if is_binary:
        own, taught = (functional.logsigmoid(torch.cat([one, -one], 1)) for one in (own, taught))
    else:
        own, taught = own.log_softmax(1), taught.log_softmax(1)
    return functional.kl_div(own, taught, reduction="none", log_target=True).sum(1) * temperature**2


class Distillation(WrappedTask):
    """A teacher without these classes gets a linear head, which is fitted before step 0 and kept in `state`."""

    inner: Classification

    def __init__(
        self,
        task: Classification,
        teacher: TeacherNetwork,
        head: nn.Linear | None,
        settings: Distill,
        *,
        is_binary: bool,
    ) -> None:
        super().__init__(task)
        self._teacher, self._settings, self._is_binary = teacher.eval(), settings, is_binary
        self.loss_reads_images, self.fixed_networks = True, (*task.fixed_networks, teacher)
        if head is not None:
            self.state = {"teacher_weight": head.weight.detach(), "teacher_bias": head.bias.detach()}

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        if self.state:
            weight, bias = self.inner.fitted_head(runner_for(self._teacher), "fitting the teacher's head")
            self.state = {"teacher_weight": weight, "teacher_bias": bias}
        return super().prepare(runner_for) or bool(self.state)

    def loss(self, outputs: Sequence[Tensor], batch: Batch, rows: range) -> Loss:
        (logits,), plain, share = outputs, self.inner.loss(outputs, batch, rows), self._settings.weight
        if (self._teacher.offset.device, self._teacher.offset.dtype) != (logits.device, logits.dtype):
            self._teacher.to(logits)
        with torch.no_grad():
            taught = self._teacher(self.inner.inputs(batch, rows)[0].to(logits))
            if self.state:
                taught = functional.linear(taught, self.state["teacher_weight"], self.state["teacher_bias"])
        apart = divergence(logits, taught, self._settings.temperature, is_binary=self._is_binary).sum()
        total = (1 - share) * plain.total + share * apart
        return replace(plain, total=total, statistics={**plain.statistics, "divergence": apart.detach()})
