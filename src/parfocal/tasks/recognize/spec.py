"""The parts of the task."""

from parfocal.tasks.common.small_networks import SMALL_RESNET
from parfocal.tasks.recognize.build import build_recognition
from parfocal.tasks.recognize.config import RecognizeRecipe
from parfocal.tasks.recognize.data.splits import RecognizeData
from parfocal.tasks.recognize.evaluate import RecognizeEvaluator
from parfocal.tasks.recognize.metrics import METRICS
from parfocal.tasks.recognize.model import RecognizerMetadata
from parfocal.tasks.recognize.report import RecognizeReport
from parfocal.tasks.spec import TaskSpec

TASK = TaskSpec(
    title="recognition model",
    recipe=RecognizeRecipe,
    data=RecognizeData,
    build=build_recognition,
    metadata=RecognizerMetadata,
    metrics=METRICS,
    evaluator=RecognizeEvaluator,
    report=RecognizeReport,
    use="predict {run} IMAGE_OR_FOLDER --gallery KNOWN_IMAGES",
    trial=lambda _: ("synthetic", SMALL_RESNET),
)
