"""Judging quantized files beside the float one, in one runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.splits.reader import open_split, validation_paths
from parfocal.distributed.process_group import ProcessGroup
from parfocal.exports.verification import Model
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource
from parfocal.quantization.fidelity import Fidelity
from parfocal.training.best_model import joined_metrics


@dataclass(frozen=True)
class Verdict:
    metrics: dict[str, float]
    fidelity: Fidelity


class FloatComparison:
    """By the task's metrics where the validation images have the model's labels, and always by agreement."""

    def __init__(self, source: ModelSource, otherwise: Dataset) -> None:
        """`otherwise` serves where `data.val` names no images."""
        self._source, self._images, data = source, otherwise, source.settings.data
        self.skipped: set[str] = set()
        self._sets: Mapping[str, Dataset] = {}
        try:
            self._sets = evaluator_of(source).validation_sets()
            self._images = next(iter(self._sets.values()))
        except BadInputError as error:
            if not isinstance(data.val, float):
                first = next(iter(validation_paths(data).values()))
                self._images = open_split(str(first), data, source.metadata.preprocessing.size, needs_labels=False)
            log.warning(f"Only agreement with the float model is measured, and no accuracy: {error}")

    def set_float(self, model: Model) -> dict[str, float]:
        metrics, self._floats = self._run(model)
        return metrics

    def __call__(self, model: Model) -> Verdict:
        metrics, outputs = self._run(model)
        fidelity = Fidelity(self._source.metadata)
        for actual, expected in zip(outputs, self._floats, strict=True):
            fidelity.add(actual, expected)
        return Verdict(metrics, fidelity)

    def _run(self, model: Model) -> tuple[dict[str, float], list[Tensor]]:
        outputs, source, process_group = list[Tensor](), self._source, ProcessGroup(torch.device("cpu"))

        def recorded(images: Tensor) -> Sequence[Tensor]:
            outputs.append(source.metadata.undeployed((results := model(images))[0]))
            return results

        metrics = {}
        if self._sets:
            evaluator = evaluator_of(source)
            # Embeddings are also scored with mirror images and a gallery, which are not validation images.
            runner = model_runner(
                source, evaluator.output, process_group, recorded if evaluator.output != "embeddings" else model
            )
            metrics = joined_metrics(evaluator.scores(runner, self._sets))
            self.skipped.update(runner.skipped())
        if not outputs:
            runner = model_runner(source, source.metadata.outputs[0], process_group, recorded)
            if not sum(1 for _ in runner.outputs(self._images, "comparing")):
                raise BadInputError(f"None of the images of {self._images.origin} could be read.")
            self.skipped.update(runner.skipped())
        return metrics, outputs
