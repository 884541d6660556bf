"""What a task must say of its model for that to label images for another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from parfocal.core.contracts import Scores
from parfocal.data.dataset import Dataset
from parfocal.inference.source import ModelSource
from parfocal.tasks import task_spec


@dataclass(frozen=True)
class RefinedHead:
    weight: Tensor
    bias: Tensor
    scores: Scores
    """Cross-validated on the labelled images."""


@dataclass(frozen=True)
class Teacher(ABC):
    source: ModelSource

    @staticmethod
    def should_stay_frozen(train: Dataset) -> bool:
        """Whether `refined_head` is likely to gain more than fine-tuning on these images would."""
        return False

    def labels(self, outputs: Tensor) -> Tensor:
        """From the deployed model's first output to the student's targets."""
        return outputs

    def refined_head(self, train: Dataset, features: Tensor, unlabelled: Tensor) -> RefinedHead | None:
        """A better linear head for the frozen embeddings of both sets, if there is one."""
        return None

    @abstractmethod
    def score_of_student(self, value: float, own: Tensor, students: Tensor) -> float:
        """The student's metric if the teacher's is `value`, from the `labels` that both give to the same new images."""


def teacher_of(source: ModelSource) -> Teacher:
    return teacher_class(source.metadata.task)(source)


def teacher_class(task: str) -> type[Teacher]:
    kind = task_spec(task).teacher
    assert kind is not None, "a task that reads data.unlabelled has a teacher"
    return kind
