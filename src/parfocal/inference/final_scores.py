"""Scoring a finished run's model on its test split, once."""

from parfocal.config.sections.execution import Execution
from parfocal.core.contracts import Scores
from parfocal.core.errors import some_of
from parfocal.core.messages import log, quiet
from parfocal.core.metrics import metric_named
from parfocal.data.splits.assignment import TEST
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource, find_model
from parfocal.layout.devices import find_device
from parfocal.training.estimate.measurement import Measurement
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import RunRecord, TestScores


def with_test_scores(record: RunRecord, folder: RunFolder, execution: Execution) -> RunRecord:
    """The stored weights are scored, in fp32, so the figure is that of the model that leaves the run."""
    if TEST not in record.data or record.status != "finished" or record.model is None or record.current_test:
        return record
    source = find_model(folder.path, {"execution.fast_paths": execution.fast_paths}, trust_code=True)
    scores, measured = scores_on_test(source, execution)
    tested = TestScores(
        step=record.model.step, weights=record.model.weights, metrics=scores.metrics, measurement=measured
    )
    return record.model_copy(update={"test": tested})


def scores_on_test(source: ModelSource, execution: Execution) -> tuple[Scores, Measurement | None]:
    evaluator, name = evaluator_of(source), source.settings.evaluate.metric
    with quiet():  # training has said it all
        splits = evaluator.data.open()
    assert splits.test is not None
    runner = model_runner(source, evaluator.output, ProcessGroup(find_device(execution.device, 1)))
    scores = evaluator.score(runner, splits.test, "testing")
    if skipped := runner.skipped():
        log.warning(f"{len(skipped):,} test images could not be read, and were left out: {some_of(skipped)}.")
    measured = Measurement.of(scores, name, metric_named(evaluator.metrics, name), splits.test.groups)
    return scores, None if splits.leak(TEST) else measured
