"""The teacher's one pass over the unlabelled images."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parfocal.config.recipe import Recipe
from parfocal.core.messages import quiet
from parfocal.core.seeding import numpy_random
from parfocal.data.audit.duplicates import Digests
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.splits.sampling import stratified_sample
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.unlabelled import Screening, open_unlabelled
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import indexed_features
from parfocal.inference.runner import forward_of, model_runner
from parfocal.inference.source import ModelSource, find_model
from parfocal.semi_supervised.refinement import refined
from parfocal.semi_supervised.suggestions import worth_labelling
from parfocal.semi_supervised.teacher import teacher_of
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.runs.folder import RunFolder

_MOST_STUDIED = 4000
"""Images of each set whose embeddings are kept, to refine the head and to suggest images."""
_AT_ONCE = 20_000
_SUGGESTED, _UNKNOWN_SHOWN = 50, 6
_FEW_TO_VALIDATE = 100
_HELD_OUT_ONE_IN, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 10, 15, 200
_SHARE_OF_TIME = 0.35
"""Of what is left of a budget."""


@dataclass(frozen=True)
class TeacherOutputs:
    source: ModelSource
    """The teacher that gave the labels."""
    estimate: Estimate | None
    images: Dataset
    """All the unlabelled ones."""
    indices: Indices
    digests: Digests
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
class TeacherPass:
    """Each process takes a share of the images, and all get the result."""

    student: Recipe
    teacher: RunFolder
    deadline: float | None

    def __call__(self, process_group: ProcessGroup) -> TeacherOutputs:
        source, seed = model_in(self.teacher, self.student), self.student.seed
        with quiet():  # training has said it all
            splits = evaluator_of(source).data.open()
        images = open_unlabelled(self.student.data, splits.train, source.metadata.preprocessing.size)
        screening = process_group.from_main(lambda: Screening.of(images, splits, self.student.data.group))
        # A group stays together, so that none is on both sides of the hold-out.
        ranks = numpy_random(seed, "unlabelled").permutation(screening.groups.max() + 1)[screening.groups]
        usable = (order := np.argsort(ranks, kind="stable"))[~(screening.is_scored | screening.is_repeat)[order]]

        ask, start = _Pass(source, process_group), time.time()
        train = stratified_sample(splits.train, _MOST_STUDIED, seed)
        labelled = ask(train, np.arange(len(train)), "the teacher reads the labelled images")
        seconds = (time.time() - start) / len(train)
        samples = process_group.from_main(lambda: self._samples(seconds, len(usable)))
        chosen, estimate = usable[:samples], self.teacher.read_record().estimate

        first, unknown = ask(images, chosen[:_MOST_STUDIED]).by_familiarity(source)
        both = train.subset(labelled.indices), labelled.features, first.features
        if better := process_group.from_main(lambda: refined(source, splits, *both, process_group.device)):
            source, estimate, ask = better.source, better.estimate, _Pass(better.source, process_group)
            first = replace(first, outputs=functional.linear(first.features, better.head.weight, better.head.bias))
        parts, unknowns = [(first.indices, first.outputs)], len(unknown.indices)
        for begin in range(_MOST_STUDIED, len(chosen), _AT_ONCE):
            known, others = ask(images, chosen[begin : begin + _AT_ONCE]).by_familiarity(source)
            parts.append((known.indices, known.outputs))
            unknowns += len(others.indices)

        indices = np.concatenate([one for one, _ in parts])
        held_out = _held_out(source, splits, screening.groups[indices])
        left_out = {
            "among the validation or test images": int(screening.is_scored.sum()),
            "copies of other images": int(screening.is_repeat.sum()),
            "beyond the limit": len(usable) - len(chosen),
            "unreadable": len(chosen) - len(indices) - unknowns,
            "unlike any labelled image": unknowns,
            "held out": held_out,
        }
        return TeacherOutputs(
            source,
            estimate,
            images,
            indices,
            screening.digests[indices[held_out:]],
            teacher_of(source).labels(torch.cat([one for _, one in parts])),
            first.features,
            held_out,
            samples,
            {reason: count for reason, count in left_out.items() if count},
            first.indices[worth_labelling(first.features, labelled.features, _SUGGESTED)].tolist(),
            unknown.indices[worth_labelling(unknown.features, labelled.features, _UNKNOWN_SHOWN)].tolist(),
        )

    def _samples(self, seconds: float, usable: int) -> int | None:
        asked = self.student.unlabelled.samples
        if asked is not None or self.deadline is None:
            return asked
        count = max(1, int(_SHARE_OF_TIME * (self.deadline - time.time()) / seconds))
        return count if count < usable else None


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


@dataclass(frozen=True)
class _Answers:
    indices: Indices
    """Of the images that can be read."""
    outputs: Tensor
    features: Tensor

    def by_familiarity(self, source: ModelSource) -> tuple["_Answers", "_Answers"]:
        """Those for the images that the model knows, and those for the ones that it calls unknown."""
        familiar, is_unknown = source.metadata.familiar, np.zeros(len(self.indices), bool)
        if familiar and len(self.indices):
            is_unknown[:] = familiar.are_unknown(self.features.numpy())
        known, unknown = (
            _Answers(self.indices[own], self.outputs[own], self.features[own]) for own in (~is_unknown, is_unknown)
        )
        return known, unknown


class _Pass:
    def __init__(self, source: ModelSource, process_group: ProcessGroup) -> None:
        forward, self._width = forward_of(source, process_group.device), len(source.metadata.head_names)

        def concatenated(images: Tensor) -> list[Tensor]:
            outputs = forward(images)
            return [torch.cat([outputs[0].float(), outputs[-1].float()], 1)]

        self._runner = model_runner(source, source.metadata.outputs[0], process_group, concatenated)

    def __call__(self, images: Dataset, indices: Indices, title: str = "the teacher labels") -> _Answers:
        if not len(indices):
            return _Answers(indices, torch.empty(0, self._width), torch.empty(0, 0))
        read, values = indexed_features(self._runner, images.subset(indices), title)
        return _Answers(indices[read.numpy()], values[:, : self._width], values[:, self._width :])
