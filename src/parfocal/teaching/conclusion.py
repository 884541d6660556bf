"""What comes after the student's own run: its estimate, and the comparison."""

from dataclasses import replace

import torch

from parfocal.config.loader import is_run
from parfocal.config.recipe import Recipe
from parfocal.core.io.files import copy_file
from parfocal.core.messages import log, quiet
from parfocal.data.splits.unlabelled import open_unlabelled
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import indexed_features
from parfocal.inference.runner import model_runner
from parfocal.layout.devices import find_device
from parfocal.teaching.comparison import clearly_beats, compared
from parfocal.teaching.labelling import model_in
from parfocal.teaching.teacher import teacher_of
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import RunRecord
from parfocal.training.setup.pseudo_labels import PseudoLabels

ALONE = "untaught"
"""The name of the weights of the student alone, where they are the run's model."""


def with_students_estimate(record: RunRecord, folder: RunFolder, student: Recipe) -> RunRecord:
    """Before the model is calibrated. If the student alone is clearly better, that one becomes the run's model."""
    pseudo = PseudoLabels.read(folder.pseudo_labels)
    teaching, changes = pseudo.about.record, dict[str, object]()
    if (estimate := _by_agreement(pseudo, record, folder, student)) is not None:
        record = record.model_copy(update={"estimate": estimate, "no_estimate": ""})
    for run in filter(lambda run: is_run(run.path), (folder.alone, folder.teacher)):
        changes |= {"suspects": found} if (found := run.read_record().suspects) is not None else {}
    alone = next((one for one in teaching.models if one.role == "student alone"), None)
    if alone and is_run((run := RunFolder((folder.path / alone.model).parent)).path):
        theirs = run.read_record()
        changes["search"] = theirs.search
        is_better = clearly_beats(alone.estimate, record.estimate, record.metric)
        if is_better and record.status == "finished" and student.quantization is None and theirs.model:
            log.warning("The unlabelled images did not help, so the run's model is that of the student alone.")
            with folder.locked():
                copy_file(run.weights, folder.weights)
            model = theirs.model.model_copy(update={"weights": ALONE})
            taught = compared("student", model_in(run, student), folder, record.estimate, None, teaching.models)
            teaching = teaching.with_student(taught.model_copy(update={"model": ""}))
            changes |= {"model": model, "estimate": theirs.estimate, "preprocessing": theirs.preprocessing}
    return record.model_copy(update=changes | {"teaching": teaching})


def with_students_row(record: RunRecord, folder: RunFolder, student: Recipe) -> RunRecord:
    """Once it has its test score."""
    assert record.teaching is not None
    if record.model is None or record.model.weights == ALONE:
        return record
    source, tested = model_in(folder, student), record.current_test
    test = tested.metrics[source.settings.evaluate.metric] if tested else None
    row = compared("student", source, folder, record.estimate, test, record.teaching.models)
    return record.model_copy(update={"teaching": record.teaching.with_student(row)})


def _by_agreement(pseudo: PseudoLabels, record: RunRecord, folder: RunFolder, student: Recipe) -> Estimate | None:
    """The teacher's estimate, less what the student loses where the two differ on images that it has not seen."""
    source, teachers = model_in(folder, student), pseudo.about.record.models[0].estimate
    if not pseudo.held_out or teachers is None or teachers.metric != source.settings.evaluate.metric:
        return None
    with quiet():
        splits = (evaluator := evaluator_of(source)).data.open()
    images = open_unlabelled(student.data, splits.train, source.metadata.preprocessing.size)
    runner = model_runner(source, evaluator.output, ProcessGroup(find_device(student.execution.device)))
    read, outputs = indexed_features(runner, images.subset(pseudo.indices[: pseudo.held_out]), "comparing")
    teacher = teacher_of(source)
    labels = torch.from_numpy(pseudo.targets)[read], teacher.labels(outputs)
    value, *ends = (teacher.score_of_student(one, *labels) for one in (teachers.value, teachers.low, teachers.high))
    # Where they differ the student may well be the one that is right, so the good end stays the teacher's.
    low, high = (ends[0], teachers.high) if record.metric.higher_is_better else (teachers.low, ends[1])
    method = f"the teacher's {teachers.method}, less the student's departures from it on {len(read):,} unlabelled ones"
    return replace(teachers, value=value, low=low, high=high, method=method)
