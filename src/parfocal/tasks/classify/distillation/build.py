"""Giving a classification task its teacher."""

import hashlib
import json
from pathlib import Path

import torch
from torch import nn

from parfocal.config.loader import refuse_untrusted
from parfocal.core.callables import names_code
from parfocal.core.contracts import Task
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.messages import log
from parfocal.inference.trained_model import TrainedModel, load_trained, trained_on_disk, trained_on_hub
from parfocal.models.memory_format import choose_memory_format, is_channels_last
from parfocal.models.metadata import ModelMetadata
from parfocal.models.weights.files import read_tensors
from parfocal.models.weights.pretrained import is_hub_name
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.distillation.task import Distillation, TeacherNetwork
from parfocal.tasks.classify.task import Classification
from parfocal.training.setup.request import BuildRequest

_KEY = "classify.distill.teacher"
_DECIDE_THE_SCORES = {"network", "network_args", "preprocessing", "classes", "activation", "quantization"}


def with_teacher(task: Classification, student: ModelMetadata, request: BuildRequest[ClassifyRecipe]) -> Task:
    settings = request.recipe.classify.distill
    if (name := settings.teacher) is None:
        return task
    found = _find(name)
    metadata = found.metadata
    if names_code(metadata.network):
        refuse_untrusted(metadata.network, "model.name", Path(name), request.trust_code)
    columns = _columns(found, student)
    log.info(f"Learning from {name}, with {'its own head' if columns else 'a head fitted to these classes'}.")
    if request.device is not None or not request.download:  # a plan or a dry run
        return task
    network = load_trained(found.fetch(), metadata, name)
    # A resume has no process group yet, but this machine's accelerator tells as much.
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    choose_memory_format(network, fast=is_channels_last(request.recipe.execution, device))
    teacher, head = TeacherNetwork(network, metadata.preprocessing, student.preprocessing, columns), None
    if columns is None:
        with request.initialising("teacher"), torch.no_grad():
            head = nn.Linear(teacher(torch.zeros(1, *student.preprocessing.shape)).shape[1], len(student.classes))
    return Distillation(task, teacher, head, settings, is_binary=student.activation == "sigmoid")


def teacher_fingerprint(name: str) -> str:
    """Of what decides its scores, and not of its file, which a run may write again with the same weights."""
    found = _find(name)
    metadata = found.metadata.model_dump(mode="json", include=_DECIDE_THE_SCORES, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for key, tensor in sorted(read_tensors(found.fetch()).items()):
        digest.update(key.encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _find(name: str) -> TrainedModel:
    if is_hub_name(name):
        return trained_on_hub(name)
    if (path := Path(name)).exists() and (found := trained_on_disk(path)) is not None:
        return found
    problem = "does not say what network it is" if path.exists() else "does not exist"
    hint = "" if path.exists() else similar_path(path)
    raise BadInputError(f"{_KEY}: {name} {problem}.{hint} Name a run folder, or hf-hub:OWNER/NAME.")


def _columns(teacher: TrainedModel, student: ModelMetadata) -> list[int] | None:
    """Where the teacher has the student's classes. Mere numbers match only if they are all of its classes."""
    for names in (teacher.metadata.classes, *teacher.other_class_names):
        place = {name: column for column, name in enumerate(names)}
        could_be_chance = len(names) != len(student.classes) and all(map(str.isdecimal, student.classes))
        scores_alike = teacher.metadata.activation == student.activation
        if scores_alike and not could_be_chance and place.keys() >= set(student.classes):
            return [place[name] for name in student.classes]
    return None
