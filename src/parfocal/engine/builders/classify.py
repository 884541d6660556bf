"""Building a classification task."""

from dataclasses import replace

from torch import nn

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.augmentation import Augmentation
from parfocal.data.caching import with_caches
from parfocal.data.dataset import Dataset
from parfocal.data.splits import open_splits, sampled
from parfocal.engine.builders.common import Built, Request, clock_of, usual_optimizer
from parfocal.engine.builders.distilled import with_teacher
from parfocal.engine.resolving import autos
from parfocal.models.adapting import check_tiles, initialise
from parfocal.models.building import build_network, output_width
from parfocal.models.description import Description
from parfocal.models.freezing import freeze
from parfocal.models.heads import head_modules, is_linear
from parfocal.models.pretrained import hub_class_names
from parfocal.recipe.fields import decided
from parfocal.recipe.schema import Recipe
from parfocal.tasks.classify.multi_label import MultiLabelClassification
from parfocal.tasks.classify.task import Classification, activation_of


def build_classification(request: Request) -> Built:
    recipe, preprocessing = request.recipe, request.preprocessing
    splits = open_splits(recipe.data, recipe.seed, preprocessing.size)
    classes, model = tuple(splits.train.classes), recipe.model
    if len(classes) < 2:
        raise BadInputError(
            f"{splits.train.origin} has only the class {classes[0]!r}, and a classifier needs two or more. "
            "Name the folder that holds the class folders, or a table of labels."
        )
    recipe = _resolve_labels(recipe, splits.train)
    splits = replace(splits, val=sampled(splits.val, recipe.evaluate.samples, recipe.seed))
    splits = with_caches(splits, recipe, preprocessing)
    transform = Augmentation(recipe.augment, preprocessing, recipe.data.scaled_decode)
    with request.initialising():
        network = build_network(model.name, model.args, len(classes), preprocessing.shape)
        output_width(network, model.name, preprocessing.shape, len(classes))
        initialise(network, model.init)
    check_tiles(model.args, decided(recipe.train.norm_batch))
    freeze(network, model.freeze, head_modules(network, len(classes)))
    recipe = _resolve(recipe, network, len(classes), new_head=_start(request, network, classes))
    description = Description(
        classes=classes,
        activation=activation_of(recipe),
        multi_label=recipe.data.multi_label is True,
        preprocessing=preprocessing,
        network=model.name,
        network_args=model.args,
    )
    kind = MultiLabelClassification if description.multi_label else Classification
    plain = kind(recipe, network, splits.train, preprocessing.for_training(recipe.augment))
    task = with_teacher(plain, description, request)
    return Built(recipe, splits, description, transform, task, clock_of(recipe.train, len(splits.train)))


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


def _start(request: Request, network: nn.Module, classes: tuple[str, ...]) -> bool:
    """Load the starting weights, and say whether the head is new."""
    asked, pretrained = request.recipe.model.new_head, request.pretrained
    if pretrained is None:
        return asked is not False
    namings = hub_class_names(pretrained.config) if pretrained.config.get("num_classes") is not None else []
    namings += [] if pretrained.classes is None else [pretrained.classes]
    keep_head = (classes in namings or not namings) if asked == "auto" else not asked
    if not request.loads_weights:
        return not keep_head
    kept = request.load_into(network, head_modules(network, len(classes)), keep_head=keep_head)
    if asked is False and not kept:
        raise BadInputError(f"model.new_head is false, but {request.origin} has no head for {len(classes)} classes.")
    log.info(f"Starting from {request.origin}, with {'its own' if kept else 'a new'} head.")
    if kept and asked == "auto" and not namings:
        log.warning(
            f"The head of {request.origin} is taken to have this data's classes, in their order, as it has "
            f"{len(classes)} outputs. If it has others, set model.new_head=true."
        )
    return not kept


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
