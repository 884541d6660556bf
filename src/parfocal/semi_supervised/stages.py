"""What comes before the student's own run: the teacher's, that of the student alone, and the labelling."""

import json
import time
from dataclasses import replace
from functools import partial

import numpy as np

from parfocal.config.loader import is_run
from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log, quiet
from parfocal.core.system.processes import is_main_process, launched_by_torchrun, torchrun_size
from parfocal.data.splits.assignment import TEST
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.distributed.launcher import on_main, run_job
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.calibration import calibrate_if_wanted
from parfocal.inference.final_scores import scores_on_test
from parfocal.inference.source import ModelSource
from parfocal.layout.devices import find_device
from parfocal.semi_supervised import recipes
from parfocal.semi_supervised.comparison import clearly_beats, compared
from parfocal.semi_supervised.teacher import teacher_class
from parfocal.semi_supervised.teacher_pass import TeacherOutputs, TeacherPass, model_in
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.job import TrainingJob
from parfocal.training.memory_retries import run_within_memory
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.lineage import seen_by_sources
from parfocal.training.runs.pseudo_labels import Labelling, PseudoLabels
from parfocal.training.runs.record import RunRecord
from parfocal.training.runs.teaching_record import ALONE, Compared, Role, TeachingRecord
from parfocal.training.setup.assembly import assemble

_SHARE_OF_TIME = 0.15
"""Of what is left of a budget, for each of the two runs."""
_SMALLEST_BATCH = 32


def with_pseudo_labels(job: TrainingJob) -> TrainingJob:
    """The student's job, once its folder has the teacher's labels. Each stage that is done is not repeated."""
    student, folder = job.requested, job.folder
    if student.data.unlabelled is None or (begun := on_main(partial(_checked, job), student.execution)) is None:
        return job
    student, recipe, validated, source = begun
    teacher, teachers_record = folder.teacher, _trained("the teacher", job, recipe, folder.teacher)
    decided = recipes.like_a_chosen_network(student, max(teachers_record.preprocessing.size))
    alone = None
    if student.unlabelled.compare:
        own = recipes.alone_recipe(student.changed(**decided), validated)
        alone = teacher if own.changed(evaluate={"every": recipe.evaluate.every}) == recipe else folder.alone
        if (teachers_record if alone is teacher else _trained("the student alone", job, own, alone)).search:
            decided = recipes.like_the_run_alone(student, alone.read_recipe())
    request = json.dumps([student.unlabelled.model_dump(), student.data.group, teacher.read_recipe().data.train])
    if (about := on_main(partial(_stored, folder, source, request), student.execution)) is None:
        labelled = _labelled(job, teacher)
        if alone and alone is not teacher and "model" not in student.unlabelled.teacher and not student.teachers():
            metric = teachers_record.metric
            if on_main(
                lambda: clearly_beats(alone.read_record().estimate, labelled.estimate, metric), student.execution
            ):
                _say("The student alone is better than that teacher, so it labels the images itself.")
                labelled = _labelled(job, teacher := alone)
        is_same = decided.get("train") == {"steps": 0}
        about = on_main(partial(_store, job, labelled, teacher, alone, request, is_same), student.execution)
    _say(f"Training the student in {folder.path}, with {about.record.summary()}")
    decided = recipes.merged(decided, recipes.last_weights(student, validated), {"unlabelled": about.decided})
    return replace(job, decided=decided)


def _checked(job: TrainingJob) -> tuple[Recipe, Recipe, int, str] | None:
    """Refuse now what the student's run would refuse later. None if that has a checkpoint to go on from.

    Else its recipe as the other runs share it, the teacher's, the number of validation images, and the fingerprint of
    the unlabelled ones.
    """
    folder, student = job.folder, job.requested
    folder.check_usable(resume=job.resume)
    if is_run(folder.path) and _needs_no_stage(folder, student):
        return None
    if not job.resume and any(one.exists() for one in (folder.teacher.path, folder.alone.path, folder.pseudo_labels)):
        raise BadInputError(f"{folder.path} already holds a run. Add --resume to go on, or name another with -o.")
    device = find_device(student.execution.device, 1)
    with quiet():
        assembly = assemble(student, trust_code=job.trust_code, download=False, process_group=ProcessGroup(device))
        if not launched_by_torchrun():
            size = student.execution.processes
            assembly.layout(ProcessGroup(device, size=size, host_size=size))
    splits = assembly.splits
    assert splits.unlabelled is not None
    if student.evaluate.folds and not student.evaluate.fold:  # the folds come last, and the others need estimates now
        student = student.changed(data={"val": assembly.recipe.data.val}, evaluate={"folds": None})
    recipe = recipes.teacher_recipe(student, may_freeze=teacher_class(student.task).should_stay_frozen(splits.train))
    return student, recipe, sum(map(len, splits.val.values())), splits.unlabelled.fingerprint()


def _needs_no_stage(folder: RunFolder, student: Recipe) -> bool:
    record = folder.read_record()
    alone = [one.model for one in record.teaching.models if one.role == "student alone"] if record.teaching else []
    if record.model and record.model.weights == ALONE and not is_run(run := (folder.path / alone[0]).parent):
        raise BadInputError(
            f"The model of {folder.path} came from {run}, which is gone, and --resume would replace it with a worse "
            f"one. Put that folder back, or start a new run with -o."
        )
    is_by_own_recipe = student.unlabelled == folder.read_recipe().unlabelled
    return bool(folder.saved_checkpoints()) or record.status not in ("running", "failed") or is_by_own_recipe


def _trained(role: str, student: TrainingJob, recipe: Recipe, folder: RunFolder) -> RunRecord:
    _say(f"Training {role} in {folder.path}:")
    now, execution = time.time(), recipe.execution
    deadline = now + _SHARE_OF_TIME * (student.deadline - now) if student.deadline and recipe.train.budget else None
    batch = _SMALLEST_BATCH if recipe.train.batch_size == "auto" else recipe.train.batch_size
    # The number of processes suits the student's batch and stages, and need not divide another batch.
    is_alike = (execution, recipe.train.batch_size) == (student.requested.execution, student.requested.train.batch_size)
    is_shared = is_alike or not batch % (torchrun_size() or execution.processes)
    recipe = recipe if is_shared else recipe.changed(execution={"processes": 1})
    job = TrainingJob(recipe, folder, True, student.trust_code, None, deadline, seen=seen_by_sources(student.requested))
    if is_shared or not launched_by_torchrun():
        record = run_within_memory(job)
    else:
        record = on_main(lambda: job(ProcessGroup(find_device(execution.device, 1))), execution)
    on_main(partial(calibrate_if_wanted, record, folder, recipe), execution)
    return record


def _labelled(job: TrainingJob, teacher: RunFolder) -> TeacherOutputs:
    return run_job(TeacherPass(job.requested, teacher, job.deadline), job.requested.execution, lambda _: None)


def _stored(folder: RunFolder, source: str, request: str) -> Labelling | None:
    about = PseudoLabels.read(folder.pseudo_labels).about if folder.pseudo_labels.exists() else None
    return about if about and (about.source, about.request) == (source, request) else None


def _store(
    job: TrainingJob,
    labelled: TeacherOutputs,
    teacher: RunFolder,
    alone: RunFolder | None,
    request: str,
    is_frozen: bool,
) -> Labelling:
    student, images, has_test = job.requested, labelled.images, TEST in teacher.read_record().data
    sources: list[tuple[Role, ModelSource, Estimate | None]] = [("teacher", labelled.source, labelled.estimate)]
    sources += [("student alone", model_in(alone, student), alone.read_record().estimate)] if alone else []
    models: list[Compared] = []
    for role, source, estimate in sources:
        scored = next((one.test for one in models if job.folder.path / one.model == source.file), None)
        if has_test and scored is None:
            scored = scores_on_test(source, student.execution)[0].metrics[source.settings.evaluate.metric]
        models.append(compared(role, source, job.folder, estimate, scored, models))
    record = TeachingRecord(
        metric=sources[-1][1].settings.evaluate.metric,
        models=models,
        taught=len(labelled.indices) - labelled.held_out,
        left_out=labelled.left_out,
        label_next=list(map(images.name, labelled.label_next)),
        unknown=list(map(images.name, labelled.unknown)),
    )
    resolved = teacher.read_recipe()
    about = Labelling(
        source=images.fingerprint(),
        request=request,
        record=record,
        shown=labelled.label_next + labelled.unknown,
        decided={"teacher": recipes.teacher_keys(student, resolved), "samples": labelled.samples},
    )
    is_same = is_frozen and alone and resolved.train.steps == 0 and _network(resolved) == _network(alone.read_recipe())
    features = labelled.features.numpy() if is_same else np.empty((0, 0), np.float32)
    pseudo_labels = PseudoLabels(
        about, labelled.indices, labelled.targets.numpy(), labelled.held_out, features, labelled.digests
    )
    pseudo_labels.write(job.folder.pseudo_labels)
    return about


def _network(recipe: Recipe) -> tuple[object, ...]:
    return recipe.model.name, recipe.model.pretrained, recipe.model.args, Preprocessing.from_recipe(recipe.data)


def _say(text: str) -> None:
    if is_main_process():
        log.info(text)
