"""Whether a request goes on with a stored run, and with what recipe."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from parfocal.config.draft import Draft
from parfocal.config.loader import is_run
from parfocal.config.object_names import with_stored_names
from parfocal.config.paths import data_keys, root_keys
from parfocal.config.recipe import Recipe
from parfocal.config.relocation import relocated
from parfocal.config.sections.fields import autos
from parfocal.config.validation import flat_keys
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.data.decode.decoder import USUAL_TONES
from parfocal.data.splits.assignment import Lineage, as_typed
from parfocal.data.splits.locator import locate_splits
from parfocal.training.checkpoints.reader import Checkpoint, newest_checkpoint
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.inventory import changes_since
from parfocal.training.runs.lineage import lineage_of, seen_by_sources
from parfocal.training.runs.pseudo_labels import PseudoLabels
from parfocal.training.runs.record import RunRecord, describe_splits
from parfocal.training.setup.assembly import Assembly, assemble_resolved
from parfocal.training.setup.defaults import CROP_AND_FLIP_KEYS

NEUTRAL_KEYS = ("execution", "checkpoint", "log", "export", "data.workers", "data.max_unreadable", "train.stop_at")


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    recipe: Recipe
    record: RunRecord
    checkpoint: Checkpoint


def find_stored_run(folder: RunFolder, *, resume: bool) -> StoredRun | None:
    """The run to go on with, or None if there is nothing to continue and starting loses nothing."""
    folder.check_usable(resume=resume)
    if not is_run(folder.path):
        return None
    record, checkpoint = folder.read_record(), newest_checkpoint(folder)
    if checkpoint is None:
        if record.status in ("stopped", "finished", "interrupted"):
            raise BadInputError(
                f"The checkpoints of {folder.path} are gone, so it cannot go on, and starting over would overwrite it. "
                f"To train on from its model, start a new run with model.pretrained={folder.path}."
            )
        return None
    return StoredRun(folder, folder.read_recipe(), record, checkpoint)


def for_restart(requested: Recipe, folder: RunFolder) -> Recipe:
    """A run of the first release that starts over keeps its BatchNorm groups, which were smaller by default."""
    if is_run(folder.path) and folder.weights.exists():
        stored = folder.read_recipe().train
        if stored.is_of_first_release and stored.batch == requested.train.batch:
            return requested.changed(train=autos(requested.train, norm_batch=stored.norm_batch))
    return requested


def check_restart(folder: RunFolder, assembly: Assembly) -> None:
    """A run that has a model and no checkpoint yet starts over, but only as the very same run."""
    stored = folder.read_recipe()
    stored = stored.changed(evaluate=autos(stored.evaluate, calibrate=assembly.recipe.evaluate.calibrate))
    stored = stored.changed(train=autos(stored.train, masks=assembly.recipe.train.masks))
    before = dict(flat_keys(stored.changed(data=autos(stored.data, **asdict(USUAL_TONES)))))
    changed = [key for key, value in flat_keys(assembly.recipe) if value != before.get(key)]
    changed = [key for key in changed if not _is_among(key, NEUTRAL_KEYS + data_keys(assembly.recipe.task))]
    if change := _data_change(assembly, folder, folder.read_record()):
        changed.append(f"the data ({change})")
    if changed:
        raise BadInputError(
            f"--resume cannot change what is computed: {some_of(changed)}. Starting over would overwrite the model in "
            f"{folder.path}. Put that back, or start a new run with -o."
        )
    _check_same_teacher(assembly, folder.read_record())


def assemble_continuation(requested: Recipe, stored: StoredRun, *, trust_code: bool = False) -> Assembly:
    requested = with_stored_names(requested, stored.recipe)
    if requested.task != stored.recipe.task:
        raise BadInputError(
            f"--resume cannot change the task, which was {stored.recipe.task}. Add task={stored.recipe.task}."
        )
    if (requested.quantization is None) != (stored.recipe.quantization is None):
        raise BadInputError(
            "--resume cannot add or remove the section `quantization`. Put that back, or start a new run with -o and "
            "model.pretrained=RUN."
        )
    resolved = dict(flat_keys(stored.recipe))
    first_request = dict(flat_keys(Recipe.of(relocated(stored.record.requested, stored.folder.path))))
    # What a run of version 1 stores for keys that were left unset.
    first_request |= dict.fromkeys(CROP_AND_FLIP_KEYS, "auto")
    first_request |= {"train.batch_size": "auto"} if first_request["train.batch_size"] == 64 else {}
    first_request |= {"quantization.profile": "fast"} if first_request.get("quantization.profile") == "portable" else {}
    # Data may move and a run may grow, so these are judged by the samples and the number of steps that they give.
    free = (
        *NEUTRAL_KEYS,
        *data_keys(requested.task),
        "data.table",
        "data.encoding",
        "data.discover",
        "train.epochs",
        "train.steps",
    )
    changes = [
        f"{key} was {_shown(resolved[key])} and is now {_shown(value)}"
        for key, value in flat_keys(requested)
        if not _is_among(key, free) and value not in (resolved[key], first_request[key])
        if (first_request[key], value) != ("auto", "jacinto")  # which an earlier release imported as `auto`
    ]
    if changes:
        raise BadInputError(
            f"--resume cannot change what is computed: {some_of(changes)}. Put that back, or start a new run with -o."
        )
    for key, reference in stored.recipe.named_code().items():
        if reference not in requested.named_code().values():
            raise BadInputError(f"The stored run names Python code. To import it, say so: {key}={reference}")
    tree, train = requested.as_tree(), requested.train
    length = stored.recipe.train if train.epochs is None and train.steps is None else train
    before, lineage = stored.recipe, lineage_of(stored.folder)
    if lineage.assignment is None and not lineage.is_of_first_release:
        lineage = replace(lineage, seen=seen_by_sources(before))
    moved, given = Draft(before.as_tree()), dict(flat_keys(requested))
    moved.override({key: given[key] for key in root_keys(requested.task)})
    recipe = Recipe.of(moved.tree).changed(
        **{section: tree[section] for section in NEUTRAL_KEYS if "." not in section},
        data=requested.data.model_dump(include={"workers", "max_unreadable", "table", "encoding", "unlabelled"})
        | _located(requested, stored, lineage),
        train={"stop_at": train.stop_at, "epochs": length.epochs, "steps": length.steps},
    )
    if (recipe.data.unlabelled is None) != (before.data.unlabelled is None):
        raise BadInputError("--resume cannot add or remove data.unlabelled. Put that back, or start a new run with -o.")
    pseudo_labels = PseudoLabels.read(stored.folder.pseudo_labels) if recipe.data.unlabelled else None
    assembly = assemble_resolved(recipe, lineage=lineage, trust_code=trust_code, pseudo_labels=pseudo_labels)
    if change := _data_change(assembly, stored.folder, stored.record):
        raise BadInputError(f"--resume needs the same data: {change}. Put it back, or start a new run with -o.")
    _check_same_teacher(assembly, stored.record)
    _check_length(assembly, stored.record)
    return assembly


def _located(requested: Recipe, stored: StoredRun, lineage: Lineage) -> dict[str, Any]:
    """The splits stay those that the run found, unless the request names other places."""
    keys, first = ("train", "val", "test"), Recipe.of(stored.record.requested).data
    now, then = (recipe.data.model_dump(include=set(keys)) for recipe in (requested, stored.recipe))
    if all(now[key] in (then[key], getattr(first, key)) for key in keys):
        return then | ({"test": False} if then["test"] == "auto" else {})
    return locate_splits(requested, lineage, search=now["train"] != then["train"])


def _data_change(assembly: Assembly, folder: RunFolder, record: RunRecord) -> str:
    """Empty if there is none. The record decides, and the inventory only explains."""
    now, classes, changes = describe_splits(assembly.splits), assembly.metadata.classes, []
    if now == record.data and classes == record.classes:
        return ""
    details = changes_since(folder.inventory, assembly.splits)
    if classes != record.classes and not details:
        differing = sorted(set(classes) ^ set(record.classes))
        changes.append(f"the classes of data.train have changed ({some_of(differing) or 'their order'})")
    for key in dict.fromkeys([*record.data, *now]):
        before, after = (splits[key].samples if key in splits else 0 for splits in (record.data, now))
        name = as_typed(key)
        if before != after:
            changes.append(f"{name} had {before:,} images and now has {after:,}")
        elif now.get(key) != record.data.get(key) and not details:
            changes.append(f"{name} has other files, labels or order")
    return "; ".join(changes + details)


def _check_same_teacher(assembly: Assembly, record: RunRecord) -> None:
    if record.teacher is not None and assembly.teacher is not None and assembly.teacher() != record.teacher:
        raise BadInputError(
            f"--resume needs the same teacher, and {some_of(assembly.recipe.teachers())} has been replaced or "
            "trained further since this run began. Put the earlier model back, or start a new run with -o."
        )


def _check_length(assembly: Assembly, record: RunRecord) -> None:
    key = "train.epochs" if assembly.recipe.train.steps is None else "train.steps"
    before, now = record.total_steps, assembly.clock.total
    if now < before:
        raise BadInputError(
            f"--resume cannot shorten a run: {key} gives {now:,} steps, and it had {before:,}. "
            "To end it early, set train.stop_at."
        )
    if now > before:
        log.warning(
            f"{key} makes the run longer, from {before:,} to {now:,} steps. Its schedules are stretched, "
            "so it will differ from a run that was this long from the start."
        )


def _is_among(key: str, keys: tuple[str, ...]) -> bool:
    return any(is_inside(key, other) for other in keys)


def _shown(value: object) -> str:
    return json.dumps(value)
