"""Building a DINO task."""

from typing import Any

from torch import nn

from parfocal.config.sections.fields import autos
from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.caches.disk import with_caches
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.adapters import initialise
from parfocal.models.building import build_network, output_width
from parfocal.models.freeze import freeze
from parfocal.models.heads import head_modules
from parfocal.models.metadata import ModelMetadata
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.data.multi_crop import MultiCrop
from parfocal.tasks.dino.defaults import with_defaults
from parfocal.tasks.dino.network import DinoHead, add_head
from parfocal.tasks.dino.task import SelfDistillation
from parfocal.tasks.dino.v2.masks import PatchMasks
from parfocal.tasks.dino.v2.network import add_version_2, check_maskable, patch_grid
from parfocal.tasks.dino.v2.task import MaskedSelfDistillation
from parfocal.training.setup.request import BuildRequest, BuiltTask, clock_of

_LOCAL_SHARE = 96 / 224


def build_dino(request: BuildRequest[DinoRecipe]) -> BuiltTask:
    request = with_defaults(request)
    recipe, preprocessing = request.recipe, request.preprocessing
    if recipe.quantization is not None:
        raise BadInputError("DINO trains in float. Leave `quantization` out, and use `parfocal quantize` on the run.")
    if recipe.evaluate.metric != "knn_top1":
        raise BadInputError("evaluate.metric must be knn_top1 for DINO.")
    splits = with_caches(request.open_splits(), recipe, preprocessing)
    network, deployed_args = _backbone(request)
    if recipe.dino.version == 2:
        check_maskable(network, recipe.model.name)
    local_size = _local_size(recipe, network, preprocessing.size)
    if request.loads_weights:
        request.load_into(network, head_modules(network, 0), keep_head=False)
        log.info(f"Starting from {request.origin}.")
        if not splits.val:
            log.warning(
                "Without labelled images, nothing checks that training improves on the starting weights. Name some in "
                "data.val, and the run keeps the start unless k-NN accuracy is at least as high."
            )
    with request.initialising("head"):
        width = output_width(network, recipe.model.name, preprocessing.shape)
        add_head(network, DinoHead(width, recipe.dino.head, recipe.dino.gelu))
        if recipe.dino.views.local_crops:
            local_size = _size_that_works(network, recipe, preprocessing, local_size, width)
        masks = None
        if recipe.dino.version == 2:
            masks = PatchMasks(recipe.seed, patch_grid(network, preprocessing.shape), recipe.dino.mask_ratio)
            add_version_2(network, recipe)
    freeze(network, recipe.model.freeze)
    recipe = recipe.changed(
        evaluate=autos(recipe.evaluate, at_start=bool(splits.val)),
        dino={"views": recipe.dino.views.model_dump() | {"local_size": local_size}},
    )
    metadata = ModelMetadata(
        task="dino", preprocessing=preprocessing, network=recipe.model.name, network_args=deployed_args
    )
    clock = clock_of(recipe.train, len(splits.train))
    transform = MultiCrop(recipe.dino.views, recipe.augment, preprocessing, local_size, recipe.data.scaled_decode)
    parts = recipe, network, preprocessing, local_size, clock
    task = SelfDistillation(*parts) if masks is None else MaskedSelfDistillation(*parts, masks)
    return BuiltTask(recipe, splits, metadata, transform, task, clock)


def _backbone(request: BuildRequest[DinoRecipe]) -> tuple[nn.Module, dict[str, Any]]:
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


def _local_size(recipe: DinoRecipe, network: nn.Module, size: tuple[int, int]) -> tuple[int, int]:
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
    network: nn.Module, recipe: DinoRecipe, preprocessing: Preprocessing, size: tuple[int, int], width: int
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
