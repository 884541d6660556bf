"""Scoring any model's embeddings on pairs."""

from collections.abc import Mapping
from typing import cast

from parfocal.config.loader import load_recipe
from parfocal.core.contracts import Runner, Scores
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.inference.evaluator import Evaluator
from parfocal.inference.source import ModelSource
from parfocal.tasks.recognize.config import RecognizeRecipe
from parfocal.tasks.recognize.data.splits import RecognizeData
from parfocal.tasks.recognize.metrics import PairScoring, note_sorted_pairs


class RecognizeEvaluator(Evaluator[RecognizeRecipe]):
    output = "embeddings"

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        asked, trained = self.recipe.recognize.verification.flip_test, source.metadata.recognition
        self.flip_test = bool(trained and trained.flip_test) if asked == "auto" else asked

    def given_sets(self) -> Mapping[str, Dataset]:
        source, opened = self.source, cast(RecognizeData, self.data).given_pairs()
        trained_on = None if source.run is None else load_recipe(source.run.recipe, trust_code=True).data.train
        for images in opened.values():
            note_sorted_pairs(images)
            if images.origin == trained_on:
                log.warning(f"{source.name} was trained on {trained_on}, so these scores say little of new images.")
        return opened

    def score(self, runner: Runner, images: Dataset, title: str) -> Scores:
        return PairScoring(self.recipe.recognize.verification.far, self.flip_test)(runner, images, title)

    def remark(self, scores: Scores) -> str:
        details = scores.details
        return (
            f"{details['pairs']:,} pairs: the folds deviate by {details['deviation']:.2%}, "
            f"and the best threshold is a cosine of {details['threshold']}"
        )
