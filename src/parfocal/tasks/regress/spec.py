"""The parts of the task."""

from parfocal.tasks.regress.build import build_regression
from parfocal.tasks.regress.config import RegressRecipe
from parfocal.tasks.regress.data.detection import claim
from parfocal.tasks.regress.data.splits import RegressData
from parfocal.tasks.regress.evaluate import RegressEvaluator
from parfocal.tasks.regress.metrics import METRICS
from parfocal.tasks.regress.model import RegressorMetadata
from parfocal.tasks.regress.report import RegressReport
from parfocal.tasks.regress.teacher import RegressTeacher
from parfocal.tasks.regress.trial import trial
from parfocal.tasks.spec import TaskSpec

TASK = TaskSpec(
    title="regression model",
    recipe=RegressRecipe,
    data=RegressData,
    build=build_regression,
    metadata=RegressorMetadata,
    metrics=METRICS,
    evaluator=RegressEvaluator,
    report=RegressReport,
    teacher=RegressTeacher,
    claim=claim,
    trial=trial,
)
