"""Which tasks read which keys, so that no setting is accepted and then ignored."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, get_args

from parfocal.config.sections.fields import Section, TaskName
from parfocal.core.errors import BadInputError
from parfocal.core.patterns import is_inside

if TYPE_CHECKING:
    from parfocal.config.recipe import Recipe

TASKS: tuple[str, ...] = get_args(TaskName)
_WITH_LABELS = ("classify", "recognize")

READ_BY: dict[str, tuple[str, ...]] = {
    **{task: (task,) for task in TASKS},
    "augment": _WITH_LABELS,
    "augment.crop_ratio": TASKS,
    "augment.custom": TASKS,
    "augment.repeats": TASKS,
    "augment.size": ("classify",),
    "augment.mixup": ("classify",),
    "augment.cutmix": ("classify",),
    "augment.mix_probability": ("classify",),
    "augment.cutmix_share": ("classify",),
    "augment.mix_partner": ("classify",),
    "data.group": ("classify", "dino"),
    "ema": _WITH_LABELS,
    "evaluate.fold": ("classify",),
    "evaluate.folds": ("classify",),
    "evaluate.samples": ("classify",),
    "evaluate.top_k": ("classify",),
    "execution.centers": ("recognize",),
    "model.new_head": _WITH_LABELS,
}
"""A key or section, with the tasks that read it. The innermost entry counts, and every task reads the rest."""

_INSTEAD = {
    ("dino", "augment"): "dino.views",
    ("dino", "ema"): "dino.teacher_momentum",
    ("dino", "evaluate.samples"): "dino.knn.gallery_samples",
    ("recognize", "evaluate.samples"): "recognize.verification.pairs",
}
_EARLIER_DEFAULTS: dict[str, object] = {"augment.flip": 0.5}
"""A complete recipe that an earlier release wrote has these, though nobody set them."""


def readers(key: str) -> tuple[str, ...]:
    return READ_BY.get(max((known for known in READ_BY if is_inside(key, known)), key=len, default=""), TASKS)


def refuse_unread_keys(recipe: "Recipe", given: Collection[str] | None = None) -> None:
    """A stored run opens and resumes whatever it has set, so on top of one only the `given` overrides count."""
    problems = [
        f"{problem}."
        for key, problem in unread_keys(recipe).items()
        if given is None or any(is_inside(key, one) or is_inside(one, key) for one in given)
    ]
    if problems:
        raise BadInputError("\n".join(problems))


def unread_keys(recipe: "Recipe") -> dict[str, str]:
    """Each key that is set to something else than its default and that the task never reads, with what to say."""
    problems = {}
    for key in _changed_keys(recipe, type(recipe).model_construct(), ""):
        if recipe.task not in (tasks := readers(key)):
            instead = [other for (task, old), other in _INSTEAD.items() if task == recipe.task and is_inside(key, old)]
            fix = f"see {instead[0]}" if instead else "add " + " or ".join(f"task={task}" for task in tasks)
            problems[key] = f"{key} has no effect, as the task is {recipe.task}. Leave it out, or {fix}"
    return problems


def without_unread_keys(tree: Mapping[str, Any], task: str, prefix: str = "") -> dict[str, Any]:
    """A stored run's recipe without what never acted on that run, so that it can start another."""
    kept = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and any(known.startswith(f"{key}.") for known in READ_BY):
            kept[name] = without_unread_keys(value, task, f"{key}.")
        elif task in readers(key):
            kept[name] = value
    return kept


def _changed_keys(section: Section, defaults: Section, prefix: str) -> Iterator[str]:
    for name in type(section).model_fields:
        key, value, usual = prefix + name, getattr(section, name), getattr(defaults, name)
        if isinstance(value, Section) and isinstance(usual, Section):
            yield from _changed_keys(value, usual, f"{key}.")
        elif value not in (usual, _EARLIER_DEFAULTS.get(key, usual)):
            yield key
