"""Scoring any model's embeddings on pairs."""

from collections.abc import Mapping
from typing import cast

from parfocal.core.contracts import Runner, Scores
from parfocal.core.messages import log
from parfocal.data.class_names import is_number
from parfocal.data.dataset import Dataset
from parfocal.inference.evaluator import Evaluator
from parfocal.inference.source import ModelSource
from parfocal.tasks.recognize.config import RecognizeRecipe
from parfocal.tasks.recognize.data.splits import RecognizeData
from parfocal.tasks.recognize.metrics import PairScoring, note_sorted_pairs
from parfocal.training.runs.lineage import seen_by


class RecognizeEvaluator(Evaluator[RecognizeRecipe]):
    output = "embeddings"

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        asked, trained = self.recipe.recognize.verification.flip_test, source.metadata.recognition
        self.flip_test = bool(trained and trained.flip_test) if asked == "auto" else asked

    def given_sets(self) -> Mapping[str, Dataset]:
        run = self.source.run
        own = run.read_recipe().data if run else None
        seen = seen_by(run) if run and own and own.val != self.recipe.data.val else None
        # Of a very large set only the classes are listed, with those that were held out.
        trained = sorted({*(seen.names.values() or self.source.lineage.classes)} - {""}) if seen else []
        opened = cast(RecognizeData, self.data).given_pairs(trained)
        for images in opened.values():
            note_sorted_pairs(images)
            # Numbered identities do not show it by their names.
            if own and images.origin == own.train and (not trained or all(map(is_number, images.classes))):
                log.warning(f"{self.source.name} was trained on {own.train}, so these scores say little of new images.")
        return opened

    def score(self, runner: Runner, images: Dataset, title: str) -> Scores:
        return PairScoring(self.recipe.recognize.verification.far, self.flip_test)(runner, images, title)

    def remark(self, scores: Scores) -> str:
        details = scores.details
        return (
            f"{details['pairs']:,} pairs: the folds deviate by {details['deviation']:.2%}, "
            f"and the best threshold is a cosine of {details['threshold']}"
        )
