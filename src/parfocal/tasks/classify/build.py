"""Building a classification task."""

from dataclasses import replace

from torch import nn

from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import decided
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.decode.image_cache import with_caches
from parfocal.data.splits.sets import open_splits, sampled
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.models.adapters import check_tiles, initialise
from parfocal.models.building import build_network, output_width
from parfocal.models.freeze import freeze
from parfocal.models.heads import head_modules, is_linear
from parfocal.models.metadata import ModelMetadata
from parfocal.tasks.classify.multi_label import MultiLabelClassification
from parfocal.tasks.classify.stored_head import load_start
from parfocal.tasks.classify.task import Classification, activation_of
from parfocal.tasks.classify.teacher import with_teacher
from parfocal.training.setup.crop_and_flip import with_crop_and_flip
from parfocal.training.setup.defaults import autos
from parfocal.training.setup.request import BuildRequest, BuiltTask, clock_of, usual_optimizer


def build_classification(request: BuildRequest) -> BuiltTask:
    recipe = request.recipe
    splits = open_splits(recipe, request.preprocessing.size, request.lineage)
    classes, model = tuple(splits.train.classes), recipe.model
    if len(classes) < 2:
        raise BadInputError(
            f"{splits.train.origin} has only the class {classes[0]!r}, and a classifier needs two or more. "
            "Name the folder that holds the class folders, or a table of labels."
        )
    request = with_crop_and_flip(replace(request, recipe=_resolve_labels(recipe, splits.train)), splits.train)
    recipe, preprocessing = request.recipe, request.preprocessing
    splits = replace(splits, val=sampled(splits.val, recipe.evaluate.samples, recipe.seed))
    splits = with_caches(splits, recipe, preprocessing)
    transform = Augmentation(recipe.augment, preprocessing, recipe.data.scaled_decode)
    with request.initialising():
        network = build_network(model.name, model.args, len(classes), preprocessing.shape)
        output_width(network, model.name, preprocessing.shape, len(classes))
        initialise(network, model.init)
    check_tiles(model.args, decided(recipe.train.norm_batch))
    freeze(network, model.freeze, head_modules(network, len(classes)))
    recipe = _resolve(recipe, network, len(classes), new_head=load_start(request, network, splits.train))
    metadata = ModelMetadata(
        classes=classes,
        activation=activation_of(recipe),
        multi_label=recipe.data.multi_label is True,
        preprocessing=preprocessing,
        network=model.name,
        network_args=model.args,
    )
    kind = MultiLabelClassification if metadata.multi_label else Classification
    plain = kind(recipe, network, splits.train, preprocessing.for_training(recipe.augment))
    task = with_teacher(plain, metadata, request)
    return BuiltTask(recipe, splits, metadata, transform, task, clock_of(recipe.train, len(splits.train)))


def _resolve_labels(recipe: Recipe, train: Dataset) -> Recipe:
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


def _resolve(recipe: Recipe, network: nn.Module, classes: int, *, new_head: bool) -> Recipe:
    """Decide what depends on the network as it was built."""
    is_pretrained = recipe.model.pretrained is not False
    heads = list(head_modules(network, classes).values())
    can_fit = bool(heads) and all(map(is_linear, heads))
    if recipe.classify.fit_head is True and not can_fit:
        raise BadInputError(f"classify.fit_head needs a linear head, and {recipe.model.name} has none. Turn it off.")
    fit_head = recipe.classify.fit_head
    if fit_head == "auto":
        fit_head = is_pretrained and new_head and can_fit and all(p.requires_grad for p in heads[0].parameters())
    return recipe.changed(
        model={"new_head": new_head},
        optimizer=usual_optimizer(recipe, network),
        evaluate=autos(recipe.evaluate, at_start=fit_head or (is_pretrained and recipe.quantization is not None)),
        classify={"fit_head": fit_head},
    )
