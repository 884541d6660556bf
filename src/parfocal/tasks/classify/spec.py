"""The parts of the task."""

from parfocal.tasks.classify.build import build_classification
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.data import ClassifyData
from parfocal.tasks.classify.evaluate import ClassifyEvaluator
from parfocal.tasks.classify.metrics import METRICS
from parfocal.tasks.classify.model import ClassifierMetadata
from parfocal.tasks.classify.report import ClassifyReport
from parfocal.tasks.classify.teacher import ClassifyTeacher
from parfocal.tasks.common.small_networks import SMALL_RESNET
from parfocal.tasks.spec import TaskSpec

TASK = TaskSpec(
    title="image classifier",
    recipe=ClassifyRecipe,
    data=ClassifyData,
    build=build_classification,
    metadata=ClassifierMetadata,
    metrics=METRICS,
    evaluator=ClassifyEvaluator,
    report=ClassifyReport,
    teacher=ClassifyTeacher,
    trial=lambda _: (
        "synthetic",
        SMALL_RESNET | {"ema": 0.9, "optimizer.clip": 1.0, "augment.mixup": 0.8, "evaluate.calibrate": False},
    ),
)
