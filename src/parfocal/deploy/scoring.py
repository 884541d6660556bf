"""Scoring a finished model on labelled images, as its task does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from parfocal.core.contracts import Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.identities import open_identity_splits, open_pairs
from parfocal.data.splits import Splits, named_as, open_splits, open_validation, sampled
from parfocal.deploy.opening import ModelSource
from parfocal.engine.builders.dino import open_knn_splits
from parfocal.engine.record import RunRecord
from parfocal.tasks.classify.metrics import ClassifierScoring
from parfocal.tasks.classify.multi_label import MultiLabelScoring
from parfocal.tasks.dino.scoring import FeatureScoring
from parfocal.tasks.recognize.scoring import PairScoring, note_sorted_pairs


@dataclass(frozen=True)
class _Labels:
    source: ModelSource
    output = "logits"

    def datasets(self) -> dict[str, Dataset]:
        source, data = self.source, self.source.settings.data
        size = source.description.preprocessing.size
        _check_has_data(source)
        opened = (
            open_splits(data, source.settings.seed, size).val
            if isinstance(data.val, float)
            else open_validation(data, size)
        )
        if not opened:
            raise BadInputError(f"No image of {data.train} was held out. Name some data: parfocal eval MODEL DATA")
        _check_held_out(source, sampled(opened, source.settings.evaluate.samples, source.settings.seed))
        namings = [source.description.classes, *source.other_class_names]
        opened = {name: named_as(namings[0], images) for name, images in opened.items()}
        return {
            name: images.relabelled(max(namings, key=lambda names: len({*names} & {*images.classes})), source.name)
            for name, images in opened.items()
        }

    def __call__(self, runner: Runner) -> dict[str, Scores]:
        datasets, described = self.datasets(), self.source.description
        settings = self.source.settings
        scoring = (
            MultiLabelScoring(described.classes)
            if settings.data.multi_label is True or any(images.label_sets for images in datasets.values())
            else ClassifierScoring(described.classes, settings.evaluate.top_k, described.activation)
        )
        return {name: scoring(runner, images, "evaluating") for name, images in datasets.items()}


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
        return open_knn_splits(settings, self.source.description.preprocessing.size)

    def __call__(self, runner: Runner) -> dict[str, Scores]:
        splits, scorings = self.searches()
        scores = {}
        for name, scoring in scorings.items():
            if scoring.gallery is None:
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
        source, size = self.source, self.source.description.preprocessing.size
        _check_has_data(source)
        if isinstance(source.settings.data.val, float):
            _check_held_out(source, held_out := open_identity_splits(source.settings, size).val)
            return held_out
        opened = open_pairs(source.settings, size)
        for images in opened.values():
            note_sorted_pairs(images)
        return opened

    def __call__(self, runner: Runner) -> dict[str, Scores]:
        datasets = self.datasets()
        scoring = PairScoring(self.source.settings.recognize.verification.far, self.source.flip_test)
        return {name: scoring(runner, images, "evaluating") for name, images in datasets.items()}


Scoring = _Labels | _Pairs | _Neighbours
_BY_TASK: dict[str, type[Scoring]] = {
    "classify": _Labels,
    "recognize": _Pairs,
    "dino": _Neighbours,
}


def scoring_of(source: ModelSource) -> Scoring:
    """Called with a runner of its `output`, it gives the scores of each validation set."""
    if source.settings.task == "classify" and not source.description.classes:
        raise BadInputError(f"{source.name} has no classes, so it cannot be scored as a classifier.")
    return _BY_TASK[source.settings.task](source)


def _check_has_data(source: ModelSource) -> None:
    data = source.settings.data
    if data.val in ("auto", 0) or (isinstance(data.val, float) and data.train is None):
        raise BadInputError(f"{source.name} has no validation data of its own. Name some: parfocal eval MODEL DATA")


def _check_held_out(source: ModelSource, opened: Mapping[str, Dataset]) -> None:
    data = source.settings.data
    if isinstance(data.val, float) and source.run is not None:
        held_out = RunRecord.read(source.run.record).data.get("data.val.val")
        if held_out is None or held_out.fingerprint != opened["val"].fingerprint():
            raise BadInputError(
                f"These are not the images that {source.name} held out, so it may have trained on them: the files "
                f"in {data.train}, the seed or data.val have changed. Name other images: parfocal eval MODEL DATA"
            )
