"""A backbone at one size, and the request that trains it."""

from dataclasses import dataclass, replace
from typing import Any

from parfocal.config.draft import Draft
from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC
from parfocal.config.sections.fields import autos
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.freeze import BACKBONE
from parfocal.models.portfolio import Backbone
from parfocal.models.weights.pretrained import data_defaults
from parfocal.training.setup.defaults import resolve_network
from parfocal.training.setup.request import BuildRequest, R

_TRAINING_SECTIONS = ("custom_task", "augment", "optimizer", "schedule", "weight_decay_schedule", "ema")


@dataclass(frozen=True)
class Candidate:
    backbone: Backbone
    side: int
    """Unless the user has set a size."""

    def request(self, request: BuildRequest[R]) -> BuildRequest[R]:
        """As if the user had named it."""
        asked = request.as_asked.changed(data=autos(request.as_asked.data, size=self.side))
        tree, backbone = asked.as_tree(), self.backbone
        sides = size if isinstance(size := tree["data"]["size"], list) else [size]
        # A ViT would drop the pixels beyond its last whole patch.
        args = {"dynamic_img_pad": True} if any(side % backbone.patch for side in sides) else {}
        model: dict[str, Any] = {"name": backbone.network, "pretrained": backbone.weights, "args": args}
        model |= {"freeze": asked.model.freeze or backbone.frozen}
        undecided = request.recipe.changed(
            model=model,
            data={key: tree["data"][key] for key in data_defaults(None)},
            augment={key: tree["augment"][key] for key in ("crop", "flip")},
        )
        recipe, pretrained = resolve_network(undecided, trust_code=False, download=False)
        return replace(settled(request, recipe), asked=asked.changed(model=model), pretrained=pretrained)


def settled(request: BuildRequest[R], recipe: R) -> BuildRequest[R]:
    return replace(request, recipe=recipe, preprocessing=Preprocessing.from_recipe(recipe.data))


def whole_images(request: BuildRequest[R], crop: str = "center") -> BuildRequest[R]:
    """With the crops and flips that are `auto` turned off, and so without their trial."""
    asked = request.as_asked
    data = asked.data.uncropped(request.recipe.data.resize)
    keys: dict[str, Any] = {"data": data, "augment": autos(asked.augment, crop=crop, flip=0.0)}
    return replace(settled(request, request.recipe.changed(**keys)), asked=asked.changed(**keys))


def leaves_the_choice(asked: Recipe) -> bool:
    """Not where a key names parts of the default network, or only that one is known to serve."""
    model, optimizer = asked.model, asked.optimizer
    names_parts = model.args or model.init or model.prefix or set(model.freeze) - {BACKBONE} or model.new_head is False
    has_rules = optimizer.rules or optimizer.no_decay not in ("auto", ())
    is_special = has_rules or asked.quantization is not None or asked.augment.size or asked.data.train == SYNTHETIC
    return model.name == "auto" and model.pretrained in ("auto", True) and not names_parts and not is_special


def asks_for_steps(asked: Recipe) -> bool:
    """Whether some key has an effect only in training."""
    usual, train = Draft({"task": asked.task}).validated(), asked.train
    if train.epochs is not None or train.steps is not None:
        return train.steps != 0
    is_set = any(getattr(asked, name) != getattr(usual, name) for name in _TRAINING_SECTIONS)
    is_stopped = train.stop_at is not None or train.early_stopping.patience is not None
    is_fitted = getattr(asked, asked.task).fit_head is not False
    return bool(is_set or is_stopped or not is_fitted or asked.teachers() or asked.data.balance)
