"""Scoring any model's embeddings by k-NN and a linear probe."""

from collections.abc import Mapping

from parfocal.core.contracts import Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.inference.evaluator import Evaluator
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.data.splits import Queries
from parfocal.tasks.dino.knn import KnnScoring


class DinoEvaluator(Evaluator[DinoRecipe]):
    output = "embeddings"

    def validation_sets(self) -> Mapping[str, Dataset]:
        if self.recipe.data.val in ("auto", 0):
            raise BadInputError(
                f"k-NN accuracy needs labels, and {self.source.name} has no labelled validation data of its own. "
                "Name images in class folders: parfocal eval MODEL DATA"
            )
        return self.data.open().val

    def score(self, runner: Runner, images: Dataset, title: str) -> Scores:
        if isinstance(images, Queries) and images.gallery is None:
            log.info(
                f"A linear probe for {images.origin} needs other images to be fitted on. Name them in dino.knn.gallery."
            )
        return KnnScoring(self.recipe.dino.knn, probe_seed=self.recipe.seed)(runner, images, title)
