"""The teacher's one pass over the unlabelled images."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor
from torch.nn import functional

from parfocal.config.recipe import Recipe
from parfocal.core.messages import log, quiet
from parfocal.core.metrics import metric_named
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.splits.sampling import stratified_sample
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.unlabelled import Screening, open_unlabelled
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import indexed_features
from parfocal.inference.runner import forward_of, model_runner
from parfocal.inference.source import ModelSource, find_model
from parfocal.models.heads import head_modules, is_linear
from parfocal.models.weights.stored import write_weights
from parfocal.teaching.suggestions import worth_labelling
from parfocal.teaching.teacher import RefinedHead, teacher_of
from parfocal.training.estimate.measurement import Estimate, Measurement
from parfocal.training.runs.folder import RunFolder

REFINED_WEIGHTS = "refined.safetensors"
_MOST_STUDIED = 4000
"""Images of each set whose embeddings are kept, to refine the head and to suggest images."""
_AT_ONCE = 20_000
_SUGGESTED, _UNKNOWN_SHOWN = 50, 6
_FEW_TO_VALIDATE = 100
_HELD_OUT_ONE_IN, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 10, 15, 200
_SHARE_OF_TIME = 0.35
"""Of what is left of a budget."""


@dataclass(frozen=True)
class Labelled:
    source: ModelSource
    """The teacher that gave the labels."""
    estimate: Estimate | None
    images: Dataset
    """All the unlabelled ones."""
    indices: Indices
    targets: Tensor
    features: Tensor
    """Of the first."""
    held_out: int
    samples: int | None
    """The limit that was put on their number."""
    left_out: dict[str, int]
    label_next: list[int]
    unknown: list[int]


@dataclass(frozen=True)
class LabellingJob:
    """Each process takes a share of the images, and all get the result."""

    student: Recipe
    teacher: RunFolder
    deadline: float | None

    def __call__(self, process_group: ProcessGroup) -> Labelled:
        source, seed = model_in(self.teacher, self.student), self.student.seed
        with quiet():  # training has said it all
            splits = evaluator_of(source).data.open()
        images = open_unlabelled(self.student.data, splits.train, source.metadata.preprocessing.size)
        screening = process_group.from_main(lambda: Screening.of(images, splits, self.student.data.group))
        # A group stays together, so that none is on both sides of the hold-out.
        ranks = numpy_random(seed, "unlabelled").permutation(screening.groups.max() + 1)[screening.groups]
        usable = (order := np.argsort(ranks, kind="stable"))[~(screening.is_scored | screening.is_repeat)[order]]

        run, start = _Pass(source, process_group), time.time()
        train = stratified_sample(splits.train, _MOST_STUDIED, seed)
        read, _, labelled = run(train, np.arange(len(train)), "the teacher reads the labelled images")
        seconds = (time.time() - start) / len(train)
        samples = process_group.from_main(lambda: self._samples(seconds, len(usable)))
        chosen, familiar = usable[:samples], source.metadata.familiar

        def are_known(embeddings: Tensor) -> Tensor:
            flags = familiar.are_unknown(embeddings.numpy()) if familiar and len(embeddings) else []
            return ~torch.tensor(flags or [False] * len(embeddings), dtype=torch.bool)

        first, outputs, features = run(images, chosen[:_MOST_STUDIED], "the teacher labels")
        is_known = are_known(features)
        strange = worth_labelling(features[~is_known], labelled, torch.ones(int((~is_known).sum())), _UNKNOWN_SHOWN)
        unknown, readable = first[~is_known.numpy()][strange].tolist(), len(first)
        first, outputs, features = first[is_known.numpy()], outputs[is_known], features[is_known]
        head, estimate = process_group.from_main(
            lambda: self._refined(source, splits, train.subset(read), labelled, features, process_group.device)
        )
        if head is not None:
            source = replace(source, file=self.teacher.path / REFINED_WEIGHTS)
            run, outputs = _Pass(source, process_group), functional.linear(features, head.weight, head.bias)
        teacher = teacher_of(source)
        parts = [(first, teacher.labels(outputs))]
        for begin in range(_MOST_STUDIED, len(chosen), _AT_ONCE):
            more, outputs, embeddings = run(images, chosen[begin : begin + _AT_ONCE], "the teacher labels")
            is_known, readable = are_known(embeddings), readable + len(more)
            parts.append((more[is_known.numpy()], teacher.labels(outputs[is_known])))
        indices, targets = np.concatenate([one for one, _ in parts]), torch.cat([one for _, one in parts])
        held_out = _held_out(source, splits, screening.groups[indices])
        left_out = {
            "among the validation or test images": int(screening.is_scored.sum()),
            "copies of other images": int(screening.is_repeat.sum()),
            "beyond the limit": len(usable) - len(chosen),
            "unreadable": len(chosen) - readable,
            "unlike any labelled image": readable - len(indices),
            "held out": held_out,
        }
        suggested = worth_labelling(features, labelled, teacher.doubt(parts[0][1]), _SUGGESTED)
        return Labelled(
            source,
            estimate,
            images,
            indices,
            targets,
            features,
            held_out,
            samples,
            {reason: count for reason, count in left_out.items() if count},
            first[suggested].tolist(),
            unknown,
        )

    def _samples(self, seconds: float, usable: int) -> int | None:
        asked = self.student.unlabelled.samples
        if asked is not None or self.deadline is None:
            return asked
        count = max(1, int(_SHARE_OF_TIME * (self.deadline - time.time()) / seconds))
        return count if count < usable else None

    def _refined(
        self,
        source: ModelSource,
        splits: Splits,
        train: Dataset,
        labelled: Tensor,
        features: Tensor,
        device: torch.device,
    ) -> tuple[RefinedHead | None, Estimate | None]:
        """And the teacher's estimate. Only features that have learned no label can be cross-validated."""
        record, metadata = self.teacher.read_record(), source.metadata
        is_frozen = record.model and not record.model.step and splits.assignment and splits.assignment.is_fresh
        heads = head_modules(source.load_network().get_submodule("network"), len(metadata.head_names))
        is_plain = metadata.quantization is None and all(
            is_linear(one) and one.bias is not None for one in heads.values()
        )
        if not (is_frozen and heads and is_plain) or not (
            head := teacher_of(source).refined_head(train, labelled, features)
        ):
            return None, record.estimate
        weights = load(source.file.read_bytes())
        for name in heads:
            weights |= {f"{name}.weight": head.weight.view_as(weights[f"{name}.weight"]), f"{name}.bias": head.bias}
        write_weights(file := self.teacher.path / REFINED_WEIGHTS, weights, metadata)
        log.info("The unlabelled images have refined the teacher's head.")
        if record.estimate is None:
            return head, None
        evaluator, name = evaluator_of(source := replace(source, file=file)), record.estimate.metric
        scores, images, method = head.scores, train, "cross-validation of the refined head on {:,} images"
        if not isinstance(source.settings.data.val, float):  # the user's own validation images say what new data is
            images, method = next(iter(splits.val.values())), "{:,} validation images"
            runner = model_runner(source, evaluator.output, ProcessGroup(device))
            scores = evaluator.score(runner, images, "evaluating")
        measured = Measurement.of(scores, name, metric_named(evaluator.metrics, name), images.groups)
        return head, measured.estimate(name, method.format(measured.samples)) if measured else None


def model_in(run: RunFolder, student: Recipe) -> ModelSource:
    """On the student's devices, in fp32."""
    keys = {"execution.fast_paths": student.execution.fast_paths, "data.workers": student.data.workers}
    return find_model(run.path, keys | {"data.max_unreadable": student.data.max_unreadable}, trust_code=True)


def _held_out(source: ModelSource, splits: Splits, groups: Indices) -> int:
    """Only where the validation images are too few to speak for themselves."""
    count = min(_MOST_HELD_OUT, len(groups) // _HELD_OUT_ONE_IN)
    if not isinstance(source.settings.data.val, float) or sum(map(len, splits.val.values())) >= _FEW_TO_VALIDATE:
        return 0
    count = int(np.argmax(groups == groups[count])) if count else 0
    return count * (count >= _FEWEST_HELD_OUT)


class _Pass:
    """Gives the indices of the images that can be read, with the model's first output and its embeddings."""

    def __init__(self, source: ModelSource, process_group: ProcessGroup) -> None:
        forward, self._width = forward_of(source, process_group.device), len(source.metadata.head_names)

        def both(images: Tensor) -> list[Tensor]:
            outputs = forward(images)
            return [torch.cat([outputs[0].float(), outputs[-1].float()], 1)]

        self._runner = model_runner(source, source.metadata.outputs[0], process_group, both)

    def __call__(self, images: Dataset, indices: Indices, title: str) -> tuple[Indices, Tensor, Tensor]:
        if not len(indices):
            return indices, torch.empty(0, self._width), torch.empty(0, 0)
        read, values = indexed_features(self._runner, images.subset(indices), title)
        return indices[read.numpy()], values[:, : self._width], values[:, self._width :]
