"""What comes after the student's own run: its estimate, and the comparison."""

from dataclasses import replace

import torch

from parfocal.config.loader import is_run
from parfocal.config.recipe import Recipe
from parfocal.core.io.files import copy_file
from parfocal.core.messages import log, quiet
from parfocal.core.metrics import Metric, metric_named
from parfocal.data.splits.unlabelled import open_unlabelled
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import indexed_features
from parfocal.inference.runner import model_runner
from parfocal.layout.devices import find_device
from parfocal.semi_supervised.comparison import clearly_beats, compared
from parfocal.semi_supervised.teacher import teacher_of
from parfocal.semi_supervised.teacher_pass import model_in
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.pseudo_labels import PseudoLabels
from parfocal.training.runs.record import RunRecord
from parfocal.training.runs.stale_exports import retire_exports
from parfocal.training.runs.teaching_record import ALONE


def with_students_estimate(record: RunRecord, folder: RunFolder, student: Recipe) -> RunRecord:
    """Before the model is calibrated. If the student alone is clearly better, that one becomes the run's model."""
    pseudo = PseudoLabels.read(folder.pseudo_labels)
    teaching = pseudo.about.record
    record = record.model_copy(update={"teaching": teaching, **_of_the_labels(folder)})
    metric, teachers = metric_named(record.all_metrics, teaching.metric), teaching.models[0].estimate
    alone = next((one for one in teaching.models if one.role == "student alone"), None)
    if teachers is None or (estimate := _by_agreement(pseudo, teachers, metric, folder, student)) is None:
        is_worse = alone is not None and clearly_beats(alone.estimate, record.estimate, metric)
    else:
        # This estimate is low where the student corrects its teacher, so it takes more to give the student up.
        is_worse = alone is not None and clearly_beats(
            alone.estimate, replace(teachers, value=estimate.value), metric, 2
        )
        estimate = _reaching(alone.estimate, estimate, metric) if alone and not is_worse else estimate
        record = record.model_copy(update={"estimate": estimate, "no_estimate": ""})
    if alone and is_worse and record.status == "finished" and student.quantization is None:
        return _with_untaught_model(record, RunFolder((folder.path / alone.model).parent), folder, student)
    return record


def _of_the_labels(folder: RunFolder) -> dict[str, object]:
    """What the runs on the labelled images have found out about them, and the search for the student."""
    records = [run.read_record() for run in (folder.alone, folder.teacher) if is_run(run.path)]
    found = [(name, getattr(one, name)) for one in records for name in ("suspects", "learning_curve")]
    found += [("search", records[0].search)] if is_run(folder.alone.path) else []
    return {name: one for name, one in found if one is not None}


def _with_untaught_model(record: RunRecord, alone: RunFolder, folder: RunFolder, student: Recipe) -> RunRecord:
    if not is_run(alone.path) or (theirs := alone.read_record()).model is None or record.teaching is None:
        return record
    log.warning("The unlabelled images did not help, so the run's model is that of the student alone.")
    with folder.locked():
        retire_exports(folder)
        copy_file(alone.weights, folder.weights)
    taught = compared("student", model_in(alone, student), folder, record.estimate, None, record.teaching.models)
    return record.model_copy(
        update={
            "model": theirs.model.model_copy(update={"weights": ALONE}),
            "estimate": theirs.estimate,
            "preprocessing": theirs.preprocessing,
            "teaching": record.teaching.with_student(taught.model_copy(update={"model": ""})),
        }
    )


def with_students_row(record: RunRecord, folder: RunFolder, student: Recipe) -> RunRecord:
    """Once it has its test score."""
    assert record.teaching is not None
    if record.model is None or record.model.weights == ALONE:
        return record
    source, tested = model_in(folder, student), record.current_test
    test = tested.metrics[source.settings.evaluate.metric] if tested else None
    row = compared("student", source, folder, record.estimate, test, record.teaching.models)
    return record.model_copy(update={"teaching": record.teaching.with_student(row)})


def _by_agreement(
    pseudo: PseudoLabels, teachers: Estimate, metric: Metric, folder: RunFolder, student: Recipe
) -> Estimate | None:
    """The teacher's estimate, less what the student loses where the two differ on images that it has not seen."""
    source = model_in(folder, student)
    if not pseudo.held_out or teachers.metric != source.settings.evaluate.metric:
        return None
    with quiet():
        splits = (evaluator := evaluator_of(source)).data.open()
    images = open_unlabelled(student.data, splits.train, source.metadata.preprocessing.size)
    runner = model_runner(source, evaluator.output, ProcessGroup(find_device(student.execution.device)))
    read, outputs = indexed_features(runner, images.subset(pseudo.indices[: pseudo.held_out]), "comparing")
    teacher = teacher_of(source)
    labels = torch.from_numpy(pseudo.targets)[read], teacher.labels(outputs)
    bad, good = (teachers.low, teachers.high)[:: metric.sign]
    value, bad = (teacher.score_of_student(one, *labels) for one in (teachers.value, bad))
    good += teachers.value - value  # where they differ, the student may be the one that is right
    low, high = sorted(
        (bad, good if metric.best is None else min(good, metric.best, key=lambda one: metric.sign * one))
    )
    method = (
        f"the teacher's estimate, less what the student loses on {len(read):,} unlabelled images that are new to it"
    )
    return replace(teachers, value=value, low=low, high=high, method=method)


def _reaching(alone: Estimate | None, own: Estimate, metric: Metric) -> Estimate:
    """A student that nothing shows to be worse than it is alone may be as good as that one may."""
    if alone is None or alone.metric != own.metric:
        return own
    return (
        replace(own, high=max(alone.high, own.high)) if metric.sign > 0 else replace(own, low=min(alone.low, own.low))
    )
