"""Building a classification task."""

from dataclasses import replace
from functools import partial

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.decode.image_cache import with_caches
from parfocal.data.splits.sampling import sampled
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.tasks.classify.config import ClassifyRecipe
from parfocal.tasks.classify.model import ClassifierMetadata
from parfocal.tasks.classify.multi_label import MultiLabelClassification
from parfocal.tasks.classify.stored_head import load_start
from parfocal.tasks.classify.task import Classification, activation_of
from parfocal.tasks.classify.teacher import teacher_fingerprint, with_teacher
from parfocal.tasks.common.fine_tuning import with_fine_tuning
from parfocal.tasks.common.head_network import network_with_head, with_head_settings
from parfocal.tasks.common.search.choice import with_network
from parfocal.tasks.common.search.probes import ClassProbe, Probe, ValueProbe
from parfocal.tasks.common.separability import Separability
from parfocal.training.setup.crop_and_flip import with_crop_and_flip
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
    request = with_fine_tuning(with_network(request, splits, probe, describe), len(splits.train))
    request = with_crop_and_flip(request, splits.train, Separability(len(classes), multi_label=multi_label))
    recipe, preprocessing = request.recipe, request.preprocessing
    splits = replace(splits, val=sampled(splits.val, recipe.evaluate.samples, recipe.seed))
    splits = with_caches(splits, recipe, preprocessing)
    transform = Augmentation.of(recipe, preprocessing)
    network = network_with_head(request, len(classes))
    new_head = load_start(request, network, splits.train)
    recipe = with_head_settings(recipe, network, len(classes), recipe.classify.fit_head, new_head=new_head)
    metadata = describe(request)
    kind = MultiLabelClassification if metadata.multi_label else Classification
    plain = kind(recipe, network, splits.train, preprocessing.for_training(recipe.augment), request.features)
    task = with_teacher(plain, metadata, request)
    clock, teacher = clock_of(recipe.train, len(splits.train)), recipe.classify.distill.teacher
    fingerprint = partial(teacher_fingerprint, teacher) if teacher else None
    return BuiltTask(recipe, splits, metadata, transform, task, clock, fingerprint, search=request.search)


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
