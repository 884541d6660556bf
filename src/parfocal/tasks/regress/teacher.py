"""A regression model as a teacher."""

import math

from torch import Tensor

from parfocal.semi_supervised.teacher import Teacher
from parfocal.tasks.regress.model import RegressorMetadata
from parfocal.tasks.regress.units import medians_and_spreads


class RegressTeacher(Teacher):
    def score_of_student(self, value: float, own: Tensor, students: Tensor) -> float:
        """The student's departures are taken as errors that have nothing to do with the teacher's."""
        metadata = self.source.metadata
        assert isinstance(metadata, RegressorMetadata)
        apart, name = (students - own).double(), self.source.settings.evaluate.metric
        if name == "r2":
            return value - float((apart / medians_and_spreads(metadata.targets)[1]).square().mean())
        return math.hypot(value, apart.abs().mean() if name == "mae" else apart.square().mean(0).sqrt().mean())
