"""A task's part of the report. The base class serves any task that scores each image by itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from markupsafe import Markup
from torch import Tensor

from parfocal.core.intervals import Interval, wilson
from parfocal.core.metrics import Metrics, metric_named
from parfocal.data.batches import Order, TrainingBatches, Transform
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.reports.context import ReportContext
from parfocal.reports.history import History
from parfocal.reports.html.markup import Content
from parfocal.tasks import task_spec

Makers = dict[str, Callable[[], Markup]]
"""By the section's title. One that raises `UnavailableError` is left out."""


@dataclass(frozen=True)
class Score:
    value: float
    interval: Interval | None = None
    basis: str = ""
    """What it was measured on."""


@dataclass(frozen=True)
class TaskReport:
    run: History

    @property
    def title(self) -> str:
        return task_spec(self.run.recipe.task).title

    @property
    def metrics(self) -> Metrics:
        return self.run.record.all_metrics

    def sections(self, context: ReportContext) -> Makers:
        return {}

    def findings(self) -> dict[str, Content]:
        """For the top of the report: the task's own questions, with their answers."""
        return {}

    def score(self, data: str, name: str, value: float) -> Score:
        """One metric of the run's model on the validation set `data`."""
        if not (images := self.run.evaluation_of_model(data).get("samples")):
            return Score(value)
        is_share = metric_named(self.metrics, name).is_share and 0 <= value <= 1
        interval = wilson(value, images * self.run.independence(data)) if is_share else None
        return Score(value, interval, f"{images:,} validation images")

    def caption(self, images: Dataset, index: int) -> str:
        """Of a training image."""
        return images.label_text(index)

    @property
    def augmentation(self) -> str:
        """What `draws` gives."""
        return "draws of the recipe's augmentation."

    def transform(self, preprocessing: Preprocessing) -> Transform:
        return Augmentation.of(self.run.recipe, preprocessing)

    def draws(self, images: Dataset, preprocessing: Preprocessing) -> Iterator[Tensor]:
        """One view of all the images at a time, as training would see them, without end."""
        order = Order(size := len(images), self.run.recipe.seed, shuffle=False)
        batches = TrainingBatches(images, self.transform(preprocessing), order, size, range(size))
        return (view for step in count() for view in batches[step].images)


def report_of(run: History) -> TaskReport:
    return task_spec(run.recipe.task).report(run)
