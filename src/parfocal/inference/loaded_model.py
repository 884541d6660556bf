"""A found model, loaded for `predict` and `embed` as its settings say."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from parfocal.config.sections.data import Data
from parfocal.core.patterns import is_inside
from parfocal.data.dataset import Values
from parfocal.data.splits.task_data import task_data
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Pixels
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.runner import batch_size_of, forward_of
from parfocal.inference.source import ModelSource
from parfocal.layout.devices import using
from parfocal.prediction.model import Model
from parfocal.prediction.stream import Stream

T = TypeVar("T")


def load_model(
    source: ModelSource, process_group: ProcessGroup, network: Callable[[Tensor], Sequence[Tensor]] | None = None
) -> Model:
    device, steps, data = process_group.device, source.metadata.preprocessing, source.settings.data
    forward, normalize, lock = forward_of(source, device, network), Normalizer(steps), threading.Lock()

    def outputs(pixels: Pixels) -> list[Values]:
        # A module may keep state during a call, and one call takes all the cores anyway.
        with lock, torch.no_grad(), using(device):
            images = torch.from_numpy(np.array(pixels, order="C")).to(device).permute(0, 3, 1, 2)
            return [output.float().cpu().numpy() for output in forward(normalize(images))]

    stream = Stream(outputs, steps, batch_size_of(source, device), processes=process_group)
    # The run's own root and columns are those of its training data.
    given = {key for key in ("root", "table", "encoding") if any(is_inside(one, f"data.{key}") for one in source.given)}
    trained = source.metadata.recognition
    return Model(
        source.name,
        source.file,
        source.metadata,
        stream if data.workers == "auto" else replace(stream, decoders=data.workers),
        Data.model_validate(data.model_dump(include=given)),
        task_data(source.settings).reader().how.get("class_depth") or (trained.identity_depth if trained else None),
        evaluator_of(source).flip_test,
    )


@dataclass(frozen=True)
class ModelJob(Generic[T]):
    """Each process loads the model, and does its share."""

    source: ModelSource
    work: Callable[[Model], T]

    def __call__(self, process_group: ProcessGroup) -> T:
        return self.work(load_model(self.source, process_group))
