"""Scoring a finished model on labelled images, as its task does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from parfocal.core.contracts import Images, Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.audit.duplicates import covers_all, digests_of
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import TEST, VAL, Lineage
from parfocal.data.splits.sets import Reader, Splits, named_as, open_splits, sampled
from parfocal.inference.source import ModelSource
from parfocal.tasks.classify.metrics import ClassifierScoring
from parfocal.tasks.classify.multi_label import MultiLabelScoring
from parfocal.tasks.dino.build import open_knn_splits
from parfocal.tasks.dino.knn import FeatureScoring
from parfocal.tasks.recognize.data.splits import open_identity_splits, open_pairs
from parfocal.tasks.recognize.metrics import PairScoring, note_sorted_pairs
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.lineage import seen_by
from parfocal.training.runs.record import RunRecord

Score = Callable[[Runner, Images, str], Scores]


@dataclass(frozen=True)
class _Labels:
    source: ModelSource
    output = "logits"

    def datasets(self) -> dict[str, Dataset]:
        source, settings, lineage = self.source, self.source.settings, self.source.lineage
        _check_has_data(source)
        if isinstance(settings.data.val, float):
            if not (opened := open_splits(settings, source.metadata.preprocessing.size, lineage).val):
                raise BadInputError(
                    f"No image of {settings.data.train} was held out. Name some: parfocal eval MODEL DATA"
                )
            _check_held_out(source, sampled(opened, settings.evaluate.samples, settings.seed))
        else:
            opened = Reader(settings.data, source.metadata.preprocessing.size, lineage).validation()
        namings = [source.metadata.classes, *source.other_class_names]
        opened = {name: named_as(namings[0], images) for name, images in opened.items()}
        opened = {
            name: images.relabelled(max(namings, key=lambda names: len({*names} & {*images.classes})), source.name)
            for name, images in opened.items()
        }
        is_given = not isinstance(settings.data.val, float)
        return {name: _unseen(source, lineage, images) if is_given else images for name, images in opened.items()}

    def __call__(self, runner: Runner) -> dict[str, Scores]:
        datasets = self.datasets()
        scoring = self._scoring(any(images.label_sets for images in datasets.values()))
        return {name: scoring(runner, images, "evaluating") for name, images in datasets.items()}

    def test(self) -> tuple[Splits, Score]:
        return open_splits(
            self.source.settings, self.source.metadata.preprocessing.size, self.source.lineage
        ), self._scoring(False)

    def _scoring(self, has_label_sets: bool) -> Score:
        settings, metadata = self.source.settings, self.source.metadata
        if settings.data.multi_label is True or has_label_sets:
            return MultiLabelScoring(metadata.classes)
        return ClassifierScoring(metadata.classes, settings.evaluate.top_k, metadata.activation)


@dataclass(frozen=True)
class _Neighbours:
    source: ModelSource
    output = "embeddings"

    def datasets(self) -> Mapping[str, Dataset]:
        return self.searches()[0].val

    def searches(self) -> tuple[Splits, dict[str, FeatureScoring]]:
        settings = self.source.settings
        if settings.data.val in ("auto", 0):
            raise BadInputError(
                f"k-NN accuracy needs labels, and {self.source.name} has no labelled validation data of its own. "
                "Name images in class folders: parfocal eval MODEL DATA"
            )
        return open_knn_splits(settings, self.source.metadata.preprocessing.size, self.source.lineage)

    def test(self) -> tuple[Splits, Score]:
        source = self.source
        splits, scorings = open_knn_splits(source.settings, source.metadata.preprocessing.size, source.lineage)
        return splits, scorings[TEST]

    def __call__(self, runner: Runner) -> dict[str, Scores]:
        splits, scorings = self.searches()
        scores = {}
        for name in splits.val:
            if (scoring := scorings[name]).gallery is None:
                log.info(
                    f"A linear probe for {name} needs other images to be fitted on. Name them in dino.knn.gallery."
                )
            scores[name] = replace(scoring, probe_seed=self.source.settings.seed)(
                runner, splits.val[name], "evaluating"
            )
        return scores


@dataclass(frozen=True)
class _Pairs:
    source: ModelSource
    output = "embeddings"

    def datasets(self) -> Mapping[str, Dataset]:
        source, size = self.source, self.source.metadata.preprocessing.size
        _check_has_data(source)
        if isinstance(source.settings.data.val, float):
            _check_held_out(source, held_out := open_identity_splits(source.settings, size, source.lineage).val)
            return held_out
        opened = open_pairs(source.settings, size, source.lineage)
        for images in opened.values():
            note_sorted_pairs(images)
        return opened

    def __call__(self, runner: Runner) -> dict[str, Scores]:
        return {name: self._scoring()(runner, images, "evaluating") for name, images in self.datasets().items()}

    def test(self) -> tuple[Splits, Score]:
        source = self.source
        return open_identity_splits(
            source.settings, source.metadata.preprocessing.size, source.lineage
        ), self._scoring()

    def _scoring(self) -> Score:
        return PairScoring(self.source.settings.recognize.verification.far, self.source.flip_test)


Scoring = _Labels | _Pairs | _Neighbours
_BY_TASK: dict[str, type[Scoring]] = {
    "classify": _Labels,
    "recognize": _Pairs,
    "dino": _Neighbours,
}


def scoring_of(source: ModelSource) -> Scoring:
    """Called with a runner of its `output`, it gives the scores of each validation set."""
    if source.settings.task == "classify" and not source.metadata.classes:
        raise BadInputError(f"{source.name} has no classes, so it cannot be scored as a classifier.")
    return _BY_TASK[source.settings.task](source)


def _check_has_data(source: ModelSource) -> None:
    data = source.settings.data
    if data.val in ("auto", 0) or (isinstance(data.val, float) and data.train is None):
        raise BadInputError(f"{source.name} has no validation data of its own. Name some: parfocal eval MODEL DATA")


def _unseen(source: ModelSource, lineage: Lineage, images: Dataset) -> Dataset:
    """What the run itself scored of these images, or else those that it has not trained on."""
    data, run = source.settings.data, source.run
    if run is None or data.group is False:
        return images
    if (kept := lineage.kept(images)) is not images:
        return kept
    if (seen := seen_by(run)) is None or (lineage.is_seeded and images.fingerprint() in _fingerprints(run)):
        return images
    digests = digests_of(images) if len(seen.digests) else np.zeros(len(images), np.uint64)
    if covers_all(repeats := seen.among(images, digests), digests):
        log.warning(f"{source.name} was trained on {images.origin}, so these scores say little of new images.")
    elif repeats.any():
        log.warning(f"{source.name} was trained on {repeats.sum():,} of these images, so it is scored without them.")
        return images.subset(np.flatnonzero(~repeats))
    return images


def _fingerprints(run: RunFolder) -> list[str]:
    return [split.fingerprint for name, split in run.read_record().data.items() if name.startswith(VAL)]


def _check_held_out(source: ModelSource, opened: Mapping[str, Dataset]) -> None:
    data = source.settings.data
    if isinstance(data.val, float) and source.run is not None:
        held_out = RunRecord.read(source.run.record).data.get("data.val.val")
        if held_out is None or held_out.fingerprint != opened["val"].fingerprint():
            raise BadInputError(
                f"These are not the images that {source.name} held out, so it may have trained on them: the files "
                f"in {data.train}, data.val or data.group have changed. Name other images: parfocal eval MODEL DATA"
            )
