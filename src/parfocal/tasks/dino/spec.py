"""The parts of the task."""

from parfocal.tasks.common.small_networks import SMALL_VIT
from parfocal.tasks.dino.build import build_dino
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.data.splits import DinoData
from parfocal.tasks.dino.evaluate import DinoEvaluator
from parfocal.tasks.dino.knn import METRICS
from parfocal.tasks.dino.model import METADATA
from parfocal.tasks.dino.report import DinoReport
from parfocal.tasks.spec import TaskSpec

TASK = TaskSpec(
    title="DINO backbone",
    recipe=DinoRecipe,
    data=DinoData,
    build=build_dino,
    metadata=METADATA,
    metrics=METRICS,
    evaluator=DinoEvaluator,
    report=DinoReport,
    use="train LABELLED_IMAGES model.pretrained={run}",
    trial=lambda _: ("synthetic", SMALL_VIT | {"dino": {"views": {"local_crops": 2}, "head": {"outputs": 64}}}),
)
