"""`evaluate.folds`: one more run for each fold, inside the run's folder."""

from pathlib import Path
from typing import Any

from parfocal.config.recipe import Recipe
from parfocal.config.relocation import relocated
from parfocal.core.messages import log, quiet
from parfocal.core.system.processes import is_main_process
from parfocal.inference.final_scores import with_test_scores
from parfocal.semi_supervised.stages import with_pseudo_labels
from parfocal.training.estimate.measurement import Estimate, Measurement
from parfocal.training.job import TrainingJob
from parfocal.training.memory_retries import run_within_memory
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import RunRecord


def cross_validate(record: RunRecord, folder: RunFolder, *, trust_code: bool) -> Estimate | None:
    """Folds that are done are only read, and one that was stopped goes on."""
    resolved = folder.read_recipe()
    count, measurements = resolved.evaluate.folds or 0, []
    for number in range(1, count + 1):
        fold, recipe = RunFolder(folder.fold(number)), _recipe_of(number, record, resolved, folder)
        with quiet(not is_main_process()):
            log.info(f"Fold {number} of {count}:")
        job = TrainingJob(recipe, fold, resume=True, trust_code=trust_code)
        done = run_within_memory(with_pseudo_labels(job))
        if is_main_process():
            fold.amend(done := with_test_scores(done, fold, recipe.execution))
            measurements.append(done.current_test and done.current_test.measurement)
    if not (measured := [one for one in measurements if one]) or len(measured) < count:
        return None
    pooled = Measurement.pooled(measured)
    method = f"{count}-fold cross-validation of the whole run on {pooled.samples:,} images"
    return pooled.estimate(resolved.evaluate.metric, method)


def _recipe_of(number: int, record: RunRecord, resolved: Recipe, folder: RunFolder) -> Recipe:
    """From what was first asked, so that each fold measures its own choices without the images that score it."""
    now: dict[str, Any] = resolved.as_tree()
    first = Recipe.of(relocated(record.requested, folder.path))
    is_moved = isinstance(start := first.model.pretrained, str) and Path(start).is_absolute()
    return first.changed(
        data={
            key: now["data"][key]
            for key in ("train", "val", "root", "val_root", "unlabelled", "workers", "max_unreadable")
        }
        | {"test": False},
        model={"pretrained": now["model"]["pretrained"]} if is_moved else {},
        train={key: now["train"][key] for key in ("epochs", "steps") if not record.search} | {"stop_at": None},
        evaluate={"fold": number},
        execution=now["execution"],
        checkpoint=now["checkpoint"] | {"keep": 1},
        log={"mlflow": False, "wandb": False, "git_diff": False},
    )
