"""Building a DINO task."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from parfocal.config.recipe import Recipe
from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.decode.image_cache import with_caches
from parfocal.data.splits.assignment import TEST, VAL, Assignment, Lineage
from parfocal.data.splits.sets import Reader, Splits, divided
from parfocal.data.splits.splitter import divide, undivided
from parfocal.data.stores import Files
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.adapters import initialise
from parfocal.models.building import build_network, output_width
from parfocal.models.freeze import freeze
from parfocal.models.heads import head_modules
from parfocal.models.metadata import ModelMetadata
from parfocal.optim.optimizers import USUAL_RATE
from parfocal.tasks.dino.knn import FeatureScoring, choose_gallery
from parfocal.tasks.dino.multi_crop import MultiCrop
from parfocal.tasks.dino.network import DinoHead, add_head
from parfocal.tasks.dino.task import SelfDistillation
from parfocal.training.setup.defaults import autos
from parfocal.training.setup.request import BuildRequest, BuiltTask, clock_of

_LOCAL_SHARE = 96 / 224
_RATE_AT_BATCH_256 = 0.5
"""Of the optimizer's usual rate, which gives the published 5e-4 for AdamW."""
_FROM_PRETRAINED = 0.1
_WEIGHT_DECAY = 0.04


def build_dino(request: BuildRequest) -> BuiltTask:
    recipe, preprocessing = request.recipe, request.preprocessing
    if recipe.quantization is not None:
        raise BadInputError("DINO trains in float. Leave `quantization` out, and use `parfocal quantize` on the run.")
    splits, scorings = open_knn_splits(recipe, preprocessing.size, request.lineage)
    splits = with_caches(splits, recipe, preprocessing)
    network, deployed_args = _backbone(request)
    local_size = _local_size(recipe, network, preprocessing.size)
    if request.loads_weights:
        request.load_into(network, head_modules(network, 0), keep_head=False)
        log.info(f"Starting from {request.origin}.")
    with request.initialising("head"):
        width = output_width(network, recipe.model.name, preprocessing.shape)
        add_head(network, DinoHead(width, recipe.dino.head, recipe.dino.gelu))
        if recipe.dino.views.local_crops:
            local_size = _size_that_works(network, recipe, preprocessing, local_size, width)
    freeze(network, recipe.model.freeze)
    rate = USUAL_RATE[recipe.optimizer.name] * _RATE_AT_BATCH_256 * recipe.train.batch_size / 256
    rate *= 1 if recipe.model.pretrained is False else _FROM_PRETRAINED
    recipe = recipe.changed(
        optimizer=autos(recipe.optimizer, lr=float(f"{rate:g}"), weight_decay=_WEIGHT_DECAY),
        evaluate=autos(recipe.evaluate, at_start=bool(splits.val)),
        dino={"views": recipe.dino.views.model_dump() | {"local_size": local_size}},
    )
    metadata = ModelMetadata(
        task="dino", classes=(), preprocessing=preprocessing, network=recipe.model.name, network_args=deployed_args
    )
    clock = clock_of(recipe.train, len(splits.train))
    transform = MultiCrop(recipe.dino.views, recipe.augment, preprocessing, local_size, recipe.data.scaled_decode)
    by_set = {id(images): scorings[name] for name, images in splits.val.items()}
    task = SelfDistillation(recipe, network, preprocessing, local_size, clock, by_set)
    return BuiltTask(recipe, splits, metadata, transform, task, clock)


def open_knn_splits(
    recipe: Recipe, size: tuple[int, int], lineage: Lineage
) -> tuple[Splits, dict[str, FeatureScoring]]:
    """The training images, whose labels if any serve only as the gallery, and the scoring of each validation set."""
    data, reader = recipe.data, Reader(recipe.data, size, lineage)
    # A finished model may be scored without any.
    train = reader.training(needs_labels=False) if data.train else Dataset.from_names("", Files(Path(), ()), ())
    if isinstance(data.val, float) and data.val and len(train.classes) < 2:
        raise BadInputError(
            f"data.val asks for k-NN accuracy, which needs labels, and {train.origin} has no class folders. "
            "Name labelled images in data.val, or set data.val=0."
        )
    given = {VAL + name: images for name, images in reader.validation().items()}
    given |= {} if (test := reader.test()) is None else {TEST: test}
    # Without labels, training on an image tells nothing of its class.
    is_gallery = len(train.classes) > 1 and recipe.dino.knn.gallery is None and bool(given or data.val)
    can_leak = is_gallery or (isinstance(data.val, float) and data.val > 0)
    splits = divided(train, given, recipe, lineage, _divide if can_leak else undivided)
    if recipe.dino.knn.gallery and not splits.val and splits.test is None:
        raise BadInputError("dino.knn.gallery needs labelled images to search it for. Name them in data.val.")
    if splits.val and data.multi_label is True:
        raise BadInputError("k-NN accuracy needs one label for each image. Set data.multi_label=false, or data.val=0.")
    scored, scorings = {}, {}
    for name, images in (splits.val | ({} if splits.test is None else {TEST: splits.test})).items():
        gallery = choose_gallery(recipe.dino.knn, splits.train, images, recipe.seed, data)
        scored[name] = images if gallery is None else images.relabelled(gallery.classes, "the gallery")
        if len(scored[name].classes) < 2:
            raise BadInputError(f"k-NN accuracy needs two classes or more, and {images.origin} has one.")
        log.info(f"k-NN matches each image of {name} with {'the others' if gallery is None else gallery.origin}.")
        scorings[name] = FeatureScoring(recipe.dino.knn, gallery, len(scored[name].classes))
    galleries = {name: scoring.gallery for name, scoring in scorings.items() if scoring.gallery is not None}
    test = scored.pop(TEST, None)
    return replace(splits, val=scored, test=test, galleries=galleries), scorings


def _divide(train: Dataset, given: Mapping[str, Dataset], recipe: Recipe, lineage: Lineage, request: str) -> Assignment:
    """Validating on the training images is sound here, as the gallery never holds the queries."""
    own = {name for name, images in given.items() if images.fingerprint() == train.fingerprint()}
    assignment = divide(train, {name: given[name] for name in given if name not in own}, recipe, lineage, request)
    whole = undivided(train, given, recipe, lineage, request)
    return replace(assignment, parts=dict(whole.parts) | dict(assignment.parts))


def _backbone(request: BuildRequest) -> tuple[nn.Module, dict[str, Any]]:
    """The network without a classifier, and the arguments that build it again once it is trained."""
    model, settings, shape = request.recipe.model, request.recipe.dino, request.preprocessing.shape
    args = dict(model.args)
    wishes: list[dict[str, Any]] = [{}]
    if not names_code(model.name):
        # Not every timm network takes these, and only building it tells.
        any_size, depth = {"dynamic_img_size": True}, {"drop_path_rate": settings.drop_path}
        wishes = [any_size | depth, depth | {"strict_img_size": False}, depth, {}]
    for wish in wishes:
        is_vit = "dynamic_img_size" in wish
        kept = ({"act_layer": "gelu_tanh"} if is_vit and settings.gelu == "tanh" else {}) | args
        try:
            with request.initialising():
                network = build_network(model.name, wish | kept, 0, shape)
            break
        except BadInputError:
            if not wish:
                raise
    with request.initialising("init"):
        initialise(network, model.init)
    if settings.gelu == "tanh" and "act_layer" not in kept:
        log.warning(
            f"dino.gelu acts only on the head here. For {model.name} itself, try model.args.act_layer=gelu_tanh."
        )
    if settings.drop_path and "drop_path_rate" not in wish | kept:
        log.info(f"{model.name} has no stochastic depth, so dino.drop_path has no effect.")
    return network, kept


def _local_size(recipe: Recipe, network: nn.Module, size: tuple[int, int]) -> tuple[int, int]:
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", 1)
    patch = (patch, patch) if isinstance(patch, int) else tuple(patch)
    asked = recipe.dino.views.local_size
    local = (asked, asked) if isinstance(asked, int) else asked
    if local == "auto":
        height, width = (
            max(1, round(side * _LOCAL_SHARE / step)) * step for side, step in zip(size, patch, strict=True)
        )
        local = height, width
    for key, sides in (("data.size", size), ("dino.views.local_size", local)):
        nearest = [max(1, round(side / step)) * step for side, step in zip(sides, patch, strict=True)]
        if nearest != list(sides):
            raise BadInputError(
                f"{key} is {sides[0]}×{sides[1]}, which is no whole number of patches of {patch[0]}×{patch[1]}. "
                f"Use {key}={nearest[0] if nearest[0] == nearest[1] else nearest}."
            )
    return local


def _size_that_works(
    network: nn.Module, recipe: Recipe, preprocessing: Preprocessing, size: tuple[int, int], width: int
) -> tuple[int, int]:
    try:
        output_width(network, recipe.model.name, (preprocessing.channels, *size), width)
    except BadInputError as error:
        problem = f"{recipe.model.name} cannot take local crops of {size[0]}×{size[1]} beside the global ones"
        if recipe.dino.views.local_size != "auto":
            raise BadInputError(f"{problem}. Use dino.views.local_size=auto, or dino.views.local_crops=0.") from error
        log.warning(f"{problem}, so they get data.size, which is slower. Consider fewer dino.views.local_crops.")
        return preprocessing.size
    return size
