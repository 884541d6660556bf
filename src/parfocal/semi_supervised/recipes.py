"""The recipes of the teacher and of the student alone, and what they settle for the student."""

from pathlib import Path
from typing import Any

from parfocal.config.draft import Draft
from parfocal.config.minimal import differences
from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import autos
from parfocal.config.sections.unlabelled import Unlabelled
from parfocal.core.errors import BadInputError, some_of
from parfocal.models.portfolio import backbone_named
from parfocal.models.weights.pretrained import data_defaults

Sections = dict[str, dict[str, Any]]

_PREPROCESSING = tuple(data_defaults(None))
_ON_ANY_NETWORK = {"device", "processes", "precision", "fast_paths"}
_SHARED = ("task", "data.train", "data.val", "data.test", "data.unlabelled", "data.group", "evaluate.fold")
"""The teacher must not train on what the student is scored on, and is compared with it."""
_FEW_TO_VALIDATE = 200
"""On fewer images, the fitted head of step 0 could beat the finished student by luck."""


def teacher_recipe(student: Recipe, *, may_freeze: bool) -> Recipe:
    keys: dict[str, Any] = dict(student.unlabelled.teacher)
    if "model" not in keys and student.teachers():
        keys["model"] = {"pretrained": student.teachers()[0]}
    draft = _plain_teacher(student)
    if Unlabelled(teacher=keys).teachers_weights or (may_freeze and "model" not in keys):
        draft.override({"train.steps": 0})
    elif student.train.budget:
        draft.override({"train.budget": student.train.budget})
    draft.merge(keys, Path.cwd(), {})
    try:
        recipe = draft.validated()
    except BadInputError as error:
        raise BadInputError(f"In unlabelled.teacher: {error}") from error
    if changed := [key for key in (*_SHARED, "evaluate.metric") if _at(recipe, key) != _at(_plain(student), key)]:
        raise BadInputError(f"unlabelled.teacher cannot set {some_of(changed)}, which it shares with the student.")
    return recipe


def teacher_keys(student: Recipe, resolved: Recipe) -> dict[str, Any]:
    """The value of `unlabelled.teacher` that gives this run again, with nothing left to choose."""
    keys = differences(resolved, _plain(student))
    keys["data"] = {key: value for key, value in keys.get("data", {}).items() if key in _PREPROCESSING}
    keys["evaluate"] = {key: value for key, value in keys.get("evaluate", {}).items() if key in ("every", "at_start")}
    return {name: own for name, own in keys.items() if own != {} and name not in ("execution", "checkpoint", "log")}


def alone_recipe(student: Recipe, validated: int) -> Recipe:
    """In float, so that it also finds the network for a quantized student."""
    evaluate = last_weights(student, validated).get("evaluate", {})
    tree = _without_teacher(student.changed(evaluate={key: evaluate[key] for key in evaluate.keys() - {"at_start"}}))
    return Recipe.of({name: own for name, own in tree.items() if name != "quantization"})


def like_a_chosen_network(student: Recipe, teacher_side: int) -> Sections:
    """A student from the portfolio gets what the search would give it, at the size nearest to its teacher's."""
    model = student.model
    if (backbone := backbone_named(model.name)) is None or model.name != backbone.network or model.args:
        return {}
    if model.pretrained not in ("auto", True):
        return {}
    side = min((backbone.size, *backbone.smaller[:1], *backbone.larger), key=lambda one: abs(one - teacher_side))
    return {"model": {"freeze": model.freeze or backbone.frozen}, "data": autos(student.data, size=side)}


def like_the_run_alone(student: Recipe, alone: Recipe) -> Sections:
    """The network that the search of that run chose."""
    tree = alone.as_tree()
    keys: Sections = {"model": {key: own for key, own in tree["model"].items() if key != "new_head"}}
    if alone.train.steps == 0 and not student.train.has_length:
        data = {key: tree["data"][key] for key in _PREPROCESSING}
        return keys | {"data": data, "augment": tree["augment"], "train": {"steps": 0}}
    return keys | {"data": {"size": tree["data"]["size"]}}


def last_weights(student: Recipe, validated: int) -> Sections:
    usual = type(student.evaluate)()
    if validated >= _FEW_TO_VALIDATE or student.train.early_stopping.patience:
        return {}
    every = {"every": 0} if student.evaluate.every == usual.every else {}
    return {"evaluate": autos(student.evaluate, at_start=False) | every}


def merged(*parts: Sections) -> Sections:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: {key: own for part in parts for key, own in part.get(name, {}).items()} for name in names}


def _without_teacher(student: Recipe) -> dict[str, Any]:
    tree = student.changed(
        data={"unlabelled": None},
        train={"stop_at": None},
        checkpoint={"keep": 1},
        log={"mlflow": False, "wandb": False, "git_diff": False},
    ).as_tree()
    for section, _, key in (key.partition(".") for key in student.MODEL_PATHS):  # the task's other teachers
        del tree[section][key]
    return {name: own for name, own in tree.items() if name not in ("unlabelled", "export")}


def _plain(student: Recipe) -> Recipe:
    return _plain_teacher(student).validated()


def _plain_teacher(student: Recipe) -> Draft:
    """It has the student's data, labels and loss, and nothing that was made for the student's network."""
    tree = _without_teacher(student)
    own = {key: tree[key] for key in ("task", "seed", "checkpoint", "log")}
    own["data"] = {key: value for key, value in tree["data"].items() if key not in _PREPROCESSING}
    own[student.task] = {key: value for key, value in tree[student.task].items() if key != "fit_head"}
    own["execution"] = {key: tree["execution"][key] for key in _ON_ANY_NETWORK}
    evaluated = ("folds", "fold", "samples", "top_k", *(() if student.custom_task else ("metric",)))
    own["evaluate"] = {key: tree["evaluate"][key] for key in evaluated}
    return Draft(own)


def _at(recipe: Recipe, key: str) -> object:
    section, _, name = key.partition(".")
    return getattr(getattr(recipe, section), name) if name else getattr(recipe, section)
