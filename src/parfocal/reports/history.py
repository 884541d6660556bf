"""All that a run folder tells without its model or its data."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from parfocal.config.draft import Draft
from parfocal.config.loader import RUN_RECIPE, RUN_RECORD, is_run, read_stored_recipe
from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.intervals import effective_samples
from parfocal.data.splits.assignment import VAL, Lineage
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.lineage import lineage_of
from parfocal.training.runs.record import RunRecord
from parfocal.training.trackers.metrics_log import Entry, read_entries


@dataclass(frozen=True)
class History:
    name: str
    folder: RunFolder
    record: RunRecord
    recipe: Recipe
    steps: list[Entry]
    evaluations: list[Entry]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            raise BadInputError(f"{path} does not exist.{similar_path(path)} A report is of a run folder.")
        if not is_run(path):
            inside = sorted(child for child in path.glob("*") if is_run(child))
            fix = f" Name the runs in it, such as {inside[0]}." if inside else ""
            raise BadInputError(f"{path} is not a run folder: it lacks {RUN_RECORD} or {RUN_RECIPE}.{fix}")
        folder, draft = RunFolder(path), Draft()
        record, document = RunRecord.read(folder.record), read_stored_recipe(path)
        draft.merge(document.tree, path, {key: f"{folder.recipe}:{line}" for key, line in document.lines.items()})
        # The figures per class are large, and `run.json` has those of the model.
        entries = [{key: one[key] for key in one if key != "per_class"} for one in read_entries(folder.metrics)]
        steps, evaluations = ([one for one in entries if one["kind"] == kind] for kind in ("train", "eval"))
        return cls(path.resolve().name, folder, record, draft.validated(), steps, evaluations)

    @property
    def metric(self) -> str:
        return self.recipe.evaluate.metric

    @property
    def validation_sets(self) -> list[str]:
        """The first picks the model."""
        return [key.removeprefix(VAL) for key in self.record.data if key.startswith(VAL)]

    @cached_property
    def lineage(self) -> Lineage:
        return lineage_of(self.folder)

    def independence(self, data: str) -> float:
        """What an image of this validation set is worth at the least, as those of a group may all fare alike."""
        assignment = self.lineage.assignment
        groups = None if assignment is None else assignment.parts[VAL + data].groups
        return 1.0 if groups is None else effective_samples(groups) / len(groups)

    def trained(self, figure: str) -> list[tuple[float, float]]:
        """The figure by step."""
        return [(entry["step"], _number(entry.get(figure))) for entry in self.steps]

    def evaluated(self, figure: str, data: str, weights: str) -> list[tuple[float, float]]:
        return [
            (entry["step"], _number(entry["metrics"].get(figure, entry.get(figure))))
            for entry in self.evaluations
            if (entry["data"], entry["weights"]) == (data, weights)
        ]

    def evaluation_of_model(self, data: str) -> Entry:
        """That of the weights in `model.safetensors`. Empty if the log has none."""
        model = self.record.model
        wanted = model and (model.step, model.weights, data)
        return next((one for one in self.evaluations if (one["step"], one["weights"], one["data"]) == wanted), {})


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) else math.nan
