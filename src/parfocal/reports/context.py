"""The run's model and data, opened only for the sections that need them, and run on a bounded sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from markupsafe import Markup
from torch import Tensor, nn

from parfocal.config.draft import Draft, Overrides
from parfocal.config.paths import data_keys
from parfocal.config.recipe import Recipe
from parfocal.config.sections.execution import Execution
from parfocal.core.errors import BadInputError
from parfocal.core.io.files import is_pattern
from parfocal.core.messages import quiet
from parfocal.core.patterns import is_inside
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.splits.assignment import VAL
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.sampling import sampled
from parfocal.data.splits.task_data import task_data
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.runner import BatchRunner
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import indexed_features
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource, find_model
from parfocal.models.memory_format import to_channels_last
from parfocal.reports.history import History
from parfocal.reports.html.markup import joined, note, warning

T = TypeVar("T")
D = TypeVar("D", bound=Dataset)
NO_OUTPUTS = "The model gives no finite output for any image that can be read."

_MACHINE_KEYS = ("data.workers", "execution.device", "execution.precision", "execution.micro_batch")


class UnavailableError(Exception):
    """A section cannot be shown, for the reason that the message gives the reader."""


def with_overrides(run: History, overrides: Overrides) -> Recipe:
    """The run's recipe for this machine. Overrides may say where the data lies now, and how to run the model."""
    draft = Draft(run.recipe.as_tree() | {"execution": Execution().model_dump(mode="json")})
    keys = draft.override(overrides)
    recipe, allowed = draft.validated(), (*data_keys(run.recipe.task), *_MACHINE_KEYS)
    for key in keys:
        if not any(is_inside(".".join(key), known) for known in allowed):
            raise BadInputError(
                f"{'.'.join(key)} cannot change a report, which shows the run as it was. "
                f"These can be set: {', '.join(allowed)}."
            )
        value: Any = draft.tree
        for name in key:
            value = value[name]
        for path in value.values() if isinstance(value, dict) else [value]:
            if (
                isinstance(path, str)
                and Path(path).is_absolute()
                and not (Path(path).exists() or is_pattern(Path(path)))
            ):
                raise BadInputError(f"{'.'.join(key)}: {path} does not exist.")
    return recipe


@dataclass(frozen=True)
class ReportContext:
    run: History
    recipe: Recipe
    """Under the overrides."""
    overrides: Overrides
    most_images: int
    trust_code: bool
    process_group: ProcessGroup

    def once(self, work: Callable[["ReportContext"], T]) -> T:
        """Sections share the result, or the failure."""
        if work not in self._outcomes:
            try:
                self._outcomes[work] = work(self)
            except Exception as error:
                self._outcomes[work] = error
        if isinstance(outcome := self._outcomes[work], Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def check_wanted(self, *code_keys: str) -> None:
        """Whether images were asked for, and the code that these keys name may be imported."""
        if not self.most_images:
            raise UnavailableError("No images were asked for.")
        for key, reference in self.recipe.named_code().items():
            if not self.trust_code and any(is_inside(key, used) for used in code_keys):
                raise UnavailableError(
                    f"The run names Python code ({key}: {reference}), and importing it would run it. "
                    "If you trust the run, add --trust-code."
                )

    @cached_property
    def source(self) -> ModelSource:
        self.check_wanted("model.name")
        if not self.run.folder.weights.is_file():
            raise UnavailableError("The run has no model.")
        return find_model(self.run.folder.path, self.overrides, trust_code=self.trust_code)

    @cached_property
    def network(self) -> nn.Module:
        to_channels_last(network := self.source.load_network().to(self.process_group.device))
        return network

    def runner(self, output: str) -> BatchRunner:
        return model_runner(self.source, output, self.process_group, self.network)

    def outputs(self, name: str, images: D, what: str = "validation images") -> tuple[D, Tensor, Markup]:
        """On a sample of the images: those that give a finite output, their outputs, and a note on which they are."""
        sample = self.bounded(images)
        indices, outputs = indexed_features(self.runner(name), sample, "reporting")
        if not (is_finite := outputs.isfinite().all(1)).any():
            raise UnavailableError(NO_OUTPUTS)
        used = sample.subset(indices[is_finite].numpy())
        return used, outputs[is_finite], self.provenance(len(sample), len(images), what, len(sample) - len(used))

    @cached_property
    def training_images(self) -> Dataset:
        recipe, size = self.recipe, self.run.record.preprocessing.size
        lineage = self.run.lineage
        with _needing_data():
            recipe = recipe.changed(
                data=locate_splits(recipe, lineage, search=recipe.data.train != self.run.recipe.data.train)
            )
            return task_data(recipe, size, lineage).training_split().train

    @cached_property
    def validation_images(self) -> Dataset:
        """Those of the set that picked the model."""
        if not self.run.validation_sets:
            raise UnavailableError("The run has no validation data.")
        evaluator = evaluator_of(self.source)
        with _needing_data():
            sets = dict(evaluator.validation_sets())
        return next(iter(sampled(sets, self.recipe.evaluate.samples, self.recipe.seed).values()))

    def shuffled(self, count: int, purpose: str) -> Indices:
        return numpy_random(self.recipe.seed, "report", purpose).permutation(count)

    def bounded(self, images: D) -> D:
        return images.subset(np.sort(self.shuffled(len(images), "sample")[: self.most_images]))

    def provenance(self, taken: int, total: int, what: str = "validation images", unusable: int = 0) -> Markup:
        """Which images a section is of."""
        which = f"all {total:,} {what}" if taken == total else f"{taken:,} of the {total:,} {what}, drawn at random"
        less = f", less {unusable:,} that could not be read or gave no finite output" if unusable else ""
        bound = f"At most {self.most_images:,} images go through the network (--images)."
        return joined(self._change, note(f"From {which}{less}. {bound}"))

    @cached_property
    def _change(self) -> Markup | None:
        names = self.run.validation_sets
        if not names or self.validation_images.fingerprint() == self.run.record.data[VAL + names[0]].fingerprint:
            return None
        return warning("These are not the validation images that the run was scored on, so the figures may differ.")

    @cached_property
    def _outcomes(self) -> dict[object, Any]:
        return {}


@contextmanager
def _needing_data() -> Iterator[None]:
    try:
        with quiet():  # training has said it all
            yield
    except BadInputError as error:
        raise UnavailableError(
            f"The run's data is needed. {error} If it has moved, add data.train=PATH and data.val=PATH."
        ) from error
