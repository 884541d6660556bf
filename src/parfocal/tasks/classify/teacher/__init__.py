"""A classifier as the teacher of unlabelled images."""

import torch
from torch import Tensor

from parfocal.data.dataset import Dataset
from parfocal.semi_supervised.teacher import RefinedHead, Teacher
from parfocal.tasks.classify.teacher.mixture import mixture_head

_FEW_PER_CLASS = 30


class ClassifyTeacher(Teacher):
    @staticmethod
    def should_stay_frozen(train: Dataset) -> bool:
        return train.label_sets is None and len(train) <= _FEW_PER_CLASS * len(train.classes)

    def labels(self, outputs: Tensor) -> Tensor:
        metadata = self.source.metadata
        if metadata.activation == "softmax":
            return outputs.softmax(1)
        return outputs.sigmoid() if metadata.multi_label else torch.nn.functional.logsigmoid(outputs).softmax(1)

    def refined_head(self, train: Dataset, features: Tensor, unlabelled: Tensor) -> RefinedHead | None:
        settings = self.source.settings
        if self.source.metadata.activation != "softmax":
            return None
        return mixture_head(train, features, unlabelled, settings.evaluate, settings.seed)

    def score_of_student(self, value: float, own: Tensor, students: Tensor) -> float:
        """The teacher's scores are calibrated, so they tell how likely each answer is to be right."""
        if not self.source.metadata.multi_label:
            return max(0.0, value - float((own.amax(1) - own.gather(1, students.argmax(1, True))[:, 0]).mean()))
        lost = ((own > 0.5) != (students > 0.5)) * (2 * own - 1).abs()
        return max(0.0, value - float(lost.sum() / (2 * own.sum()).clamp_min(1)))  # as F1 counts a mistake
