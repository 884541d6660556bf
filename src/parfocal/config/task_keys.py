"""Which tasks read which keys, so that no setting is accepted and then ignored."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from parfocal.config.sections.fields import Section
from parfocal.core.errors import BadInputError
from parfocal.core.patterns import is_inside
from parfocal.tasks import DEFAULT_TASK, registered, task_spec, usable_tasks

if TYPE_CHECKING:
    from parfocal.config.recipe import Recipe

ONE_VIEW = ("augment", "ema", "model.new_head")
"""Of a task that learns from one augmented view of each labelled image."""
PER_IMAGE = ("data.group", "evaluate.fold", "evaluate.folds", "evaluate.samples", "evaluate.calibrate")
"""Of one that scores each image by itself."""
MIXING = ("augment.mixup", "augment.cutmix", "augment.mix_probability", "augment.cutmix_share", "augment.mix_partner")
SEARCHING = ("model.max_latency", "model.max_size", "train.budget")
"""Of one that chooses its own network."""
TEACHING = ("data.unlabelled", "unlabelled")
"""Of one whose model can label images for another."""
OPTIONAL_KEYS = (
    *(*ONE_VIEW, *PER_IMAGE, *MIXING, *SEARCHING, *TEACHING),
    *("augment.size", "evaluate.top_k", "execution.centers"),
)
"""A task reads those in its `READS`. The innermost entry counts, and every task reads the other keys."""
_ALWAYS_READ = ("augment.crop_ratio", "augment.custom", "augment.repeats")
_EARLIER_DEFAULTS: dict[str, object] = {"augment.flip": 0.5}
"""A complete recipe that an earlier release wrote has these, though nobody set them."""


def reads(task: str, key: str) -> bool:
    if (section := key.partition(".")[0]) in registered():
        return section == task
    entry = max((known for known in (*OPTIONAL_KEYS, *_ALWAYS_READ) if is_inside(key, known)), key=len, default="")
    return entry not in OPTIONAL_KEYS or entry in task_spec(task).recipe.READS


def refuse_unread_keys(recipe: "Recipe", given: Collection[str] | None = None) -> None:
    """A stored run opens and resumes whatever it has set, so on top of one only the `given` overrides count."""
    problems = [
        _problem(recipe.task, key)
        for key in _changed_keys(recipe, type(recipe).model_construct(), "")
        if not reads(recipe.task, key)
        if given is None or any(is_inside(key, one) or is_inside(one, key) for one in given)
    ]
    if not problems and given is None and recipe.data.unlabelled is None:
        keys = _changed_keys(recipe.unlabelled, type(recipe.unlabelled)(), "unlabelled.")
        problems = [f"{key} has no effect without data.unlabelled." for key in keys]
    if problems:
        raise BadInputError("\n".join(problems))


def without_other_sections(tree: Mapping[str, Any], own: type["Recipe"]) -> dict[str, Any]:
    others = [name for name in tree if name in registered() and name not in own.model_fields]
    for name in others:
        try:
            theirs = task_spec(name).recipe.model_validate({"task": name, name: tree[name]})
            changed = _changed_keys(getattr(theirs, name), type(theirs).model_fields[name].default, f"{name}.")
            key = next(changed, None)
        except ValidationError:
            key = name
        if key is not None:
            raise BadInputError(_problem(tree.get("task") or DEFAULT_TASK, key))
    return {name: value for name, value in tree.items() if name not in others}


def without_unread_keys(tree: Mapping[str, Any], task: str, prefix: str = "") -> dict[str, Any]:
    """A stored run's recipe without what never acted on that run, so that it can start another."""
    kept = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and any(known.startswith(f"{key}.") for known in OPTIONAL_KEYS):
            kept[name] = without_unread_keys(value, task, f"{key}.")
        elif reads(task, key):
            kept[name] = value
    return kept


def _problem(task: str, key: str) -> str:
    instead = [other for old, other in task_spec(task).recipe.INSTEAD.items() if is_inside(key, old)]
    readers = (f"task={other}" for other in usable_tasks() if reads(other, key))
    fix = f"see {instead[0]}" if instead else f"add {' or '.join(readers)}"
    return f"{key} has no effect, as the task is {task}. Leave it out, or {fix}."


def _changed_keys(section: Section, defaults: Section, prefix: str) -> Iterator[str]:
    for name in type(section).model_fields:
        key, value, usual = prefix + name, getattr(section, name), getattr(defaults, name)
        if isinstance(value, Section) and isinstance(usual, Section):
            yield from _changed_keys(value, usual, f"{key}.")
        elif value not in (usual, _EARLIER_DEFAULTS.get(key, usual)):
            yield key
