"""A classifier's sections of the report."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from parfocal.core.intervals import samples_of_mean, wilson
from parfocal.core.metrics import Metrics, metric_named
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.reports.context import ReportContext
from parfocal.reports.html.markup import Content
from parfocal.reports.task_report import Makers, Score, TaskReport
from parfocal.tasks.classify.metrics import trivial_top_k
from parfocal.tasks.classify.mixup import Mixer
from parfocal.tasks.classify.report import multi_label, single_label


class ClassifyReport(TaskReport):
    @property
    def is_multi_label(self) -> bool:
        return self.run.recipe.data.multi_label is True

    @property
    def title(self) -> str:
        return "multi-label classifier" if self.is_multi_label else "classifier"

    @property
    def metrics(self) -> Metrics:
        return {**super().metrics, **trivial_top_k(self.run.recipe.evaluate.top_k, len(self.run.record.classes))}

    def sections(self, context: ReportContext) -> Makers:
        kind = multi_label if self.is_multi_label else single_label
        return {
            "Classes": partial(single_label.per_class, self.run),
            "Confusion": partial(kind.confusion, context),
            "Calibration": partial(kind.calibration, context),
            "Confident mistakes": partial(kind.mistakes, context),
        }

    def findings(self) -> dict[str, Content]:
        return {"Which classes fail?": single_label.weakest_classes(self.run)}

    def score(self, data: str, name: str, value: float) -> Score:
        plain, model = super().score(data, name, value), self.run.record.model
        if not (metric_named(self.metrics, name).over_classes or name == "micro_f1"):
            return plain
        if model is None or not model.per_class or data != self.run.validation_sets[0]:
            return replace(plain, interval=None)
        share = self.run.independence(data)
        sizes = [own["samples"] * share for own in model.per_class.values()]
        return replace(plain, interval=wilson(value, sum(sizes) if name == "micro_f1" else samples_of_mean(sizes)))

    @property
    def augmentation(self) -> str:
        augment = self.run.recipe.augment
        return super().augmentation + " Mixup and CutMix blend the rows." * bool(augment.mixup or augment.cutmix)

    def draws(self, images: Dataset, preprocessing: Preprocessing) -> Iterator[Tensor]:
        recipe, size = self.run.recipe, len(images)
        mixer = Mixer(recipe.augment, recipe.seed, size, size, preprocessing.for_training(recipe.augment).size)
        for step, view in enumerate(super().draws(images, preprocessing)):
            mix = mixer.plan(step)
            yield view if mix is None else mix.images(view.float(), view[mix.partners].float()).round().byte()
