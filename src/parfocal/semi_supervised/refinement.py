"""Giving a frozen teacher the better head that its task finds with the unlabelled images."""

from dataclasses import dataclass, replace

import torch
from safetensors.torch import load
from torch import Tensor

from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.splits.sets import Splits
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource
from parfocal.models.heads import head_modules, is_linear
from parfocal.models.weights.stored import write_weights
from parfocal.semi_supervised.teacher import RefinedHead, teacher_of
from parfocal.training.estimate.measurement import Estimate, Measurement
from parfocal.training.runs.record import RunRecord

_WEIGHTS = "refined.safetensors"


@dataclass(frozen=True)
class Refinement:
    source: ModelSource
    """Beside the run's own model, which stays as its record describes it."""
    head: RefinedHead
    estimate: Estimate | None


def refined(
    source: ModelSource, splits: Splits, train: Dataset, labelled: Tensor, unlabelled: Tensor, device: torch.device
) -> Refinement | None:
    """From the embeddings of both sets. Only those that have learned no label can be cross-validated."""
    assert source.run is not None
    record, metadata = source.run.read_record(), source.metadata
    if record.model is None or record.model.step or not (splits.assignment and splits.assignment.is_fresh):
        return None
    heads = head_modules(source.load_network().get_submodule("network"), len(metadata.head_names))
    if metadata.quantization or not heads or not all(is_linear(one) and one.bias is not None for one in heads.values()):
        return None
    if (head := teacher_of(source).refined_head(train, labelled, unlabelled)) is None:
        return None
    weights = load(source.file.read_bytes())
    for name in heads:
        weights |= {f"{name}.weight": head.weight.view_as(weights[f"{name}.weight"]), f"{name}.bias": head.bias}
    source = replace(source, file=source.file.with_name(_WEIGHTS))
    write_weights(source.file, weights, metadata)
    log.info("The unlabelled images have refined the teacher's head.")
    return Refinement(source, head, _estimate(source, record, head, train, splits, device))


def _estimate(
    source: ModelSource, record: RunRecord, head: RefinedHead, train: Dataset, splits: Splits, device: torch.device
) -> Estimate | None:
    if record.estimate is None:
        return None
    scores, images, method = head.scores, train, "cross-validation on {:,} labelled images"
    if not isinstance(source.settings.data.val, float):  # the user's own validation images say what new data is
        evaluator, images, method = evaluator_of(source), next(iter(splits.val.values())), "{:,} validation images"
        scores = evaluator.score(model_runner(source, evaluator.output, ProcessGroup(device)), images, "evaluating")
    measured = Measurement.of(scores, record.estimate.metric, record.metric, images.groups)
    return measured.estimate(record.estimate.metric, method.format(measured.samples)) if measured else None
