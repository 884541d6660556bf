"""Building a classification task."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.label_sets import LabelSets
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.distillation.build import teacher_fingerprint, with_teacher
from parfocal.tasks.classify.model import ClassifierMetadata
from parfocal.tasks.classify.multi_label import MultiLabelClassification
from parfocal.tasks.classify.stored_head import load_start
from parfocal.tasks.classify.task import Classification, activation_of
from parfocal.tasks.common.fine_tuning import with_fine_tuning
from parfocal.tasks.common.head_network import network_with_head, with_head_settings
from parfocal.tasks.common.search.choice import with_network
from parfocal.tasks.common.search.probes import ClassProbe, ValueProbe
from parfocal.tasks.common.separability import Separability
from parfocal.tasks.common.student_data import StudentData, ready_to_train
from parfocal.training.setup.crop_and_flip import with_crop_and_flip
from parfocal.training.setup.linear_probe import Probe
from parfocal.training.setup.request import BuildRequest, BuiltTask, clock_of


def build_classification(request: BuildRequest[ClassifyRecipe]) -> BuiltTask:
    recipe, splits = request.recipe, request.open_splits()
    classes = tuple(splits.train.classes)
    if len(classes) < 2:
        raise BadInputError(
            f"{splits.train.origin} has only the class {classes[0]!r}, and a classifier needs two or more. "
            "Name the folder that holds the class folders, or a table of labels."
        )
    request = replace(request, recipe=_resolve_labels(recipe, splits.train))
    multi_label, describe = request.recipe.data.multi_label is True, partial(_metadata, classes)
    probe: Probe = ValueProbe(lambda sample: sample.truth.astype(float)) if multi_label else ClassProbe()
    both = StudentData.of(request, splits, lambda images: images.all_labels().flags(len(classes)))
    images = splits.train if both is None else _with_labels(both, multi_label)
    request = with_fine_tuning(with_network(request, splits, probe, describe), len(images))
    request = with_crop_and_flip(request, images, Separability(len(classes), multi_label=multi_label))
    recipe, preprocessing = request.recipe, request.preprocessing
    splits, images = ready_to_train(request, splits, images, both)
    transform = Augmentation.of(recipe, preprocessing)
    network = network_with_head(request, len(classes))
    new_head = load_start(request, network, splits.train)
    recipe = with_head_settings(recipe, network, len(classes), recipe.classify.fit_head, new_head=new_head)
    metadata = describe(request)
    kind = MultiLabelClassification if metadata.multi_label else Classification
    known, soft_labels = (
        (both.known_features(request), torch.from_numpy(both.targets)) if both else (request.features, None)
    )
    plain = kind(recipe, network, images, preprocessing.for_training(recipe.augment), known, soft_labels)
    task = with_teacher(plain, metadata, request)
    clock, teacher = clock_of(recipe.train, len(images)), recipe.classify.distill.teacher
    fingerprint = partial(teacher_fingerprint, teacher) if teacher else None
    return BuiltTask(
        recipe, splits, metadata, transform, task, clock, fingerprint, search=request.search, probe=probe, images=images
    )


def _with_labels(both: StudentData, multi_label: bool) -> Dataset:
    """The likeliest ones, to sample and to balance by."""
    if not multi_label:
        return replace(both.images, labels=both.targets.argmax(1))
    owners, members = np.nonzero(both.targets > 0.5)
    sets = LabelSets.of_pairs(owners, members, len(both.images))
    return replace(both.images, labels=sets.rarest(), label_sets=sets)


def _metadata(classes: tuple[str, ...], request: BuildRequest[ClassifyRecipe]) -> ClassifierMetadata:
    recipe = request.recipe
    return ClassifierMetadata(
        classes=classes,
        activation=activation_of(recipe),
        multi_label=recipe.data.multi_label is True,
        preprocessing=request.preprocessing,
        network=recipe.model.name,
        network_args=recipe.model.args,
    )


def _resolve_labels(recipe: ClassifyRecipe, train: Dataset) -> ClassifyRecipe:
    """With several labels per image, cross-entropy is the binary one, and `map` takes the place of `top1`."""
    if recipe.data.balance and recipe.classify.class_weights == "balanced":
        log.warning("data.balance and classify.class_weights=balanced each make up for rare classes. Use one of them.")
    if recipe.data.multi_label is not True and train.label_sets is None:
        return recipe.changed(data={"multi_label": False})
    if train.all_labels().sizes.max() < 2:
        log.warning(f"No image of {train.origin} has two labels. If some should, set data.table.label_separator.")
    terms = [term.model_dump() for term in recipe.classify.loss]
    return recipe.changed(
        data={"multi_label": True},
        classify={"loss": [term | {"name": "sigmoid"} if term["name"] == "cross_entropy" else term for term in terms]},
        evaluate={"metric": "map"} if recipe.evaluate.metric == "top1" else {},
    )
