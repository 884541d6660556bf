"""The recipe of a classifier."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import (
    Auto,
    Code,
    Count,
    Momentum,
    NonNegative,
    Positive,
    Section,
    Several,
    Share,
    Text,
    autos,
)
from parfocal.config.task_keys import MIXING, ONE_VIEW, PER_IMAGE, SEARCHING, TEACHING
from parfocal.core.callables import names_code
from parfocal.models.freeze import BACKBONE


class LossTerm(Section):
    SHORT_FORMS = ({"type": "string"},)

    name: Literal["cross_entropy", "sigmoid", "focal"] | Code = "cross_entropy"
    """`cross_entropy`, `sigmoid`, the sigmoid `focal` loss, or your own as `package.module:callable`. With several
    labels per image, `cross_entropy` stands for the binary one, `sigmoid`."""
    weight: Positive = 1.0
    """Its weight in the sum of losses."""
    smoothing: Momentum | None = None
    """Its label smoothing v. Default: `classify.label_smoothing`."""
    smoothing_mode: Literal["spread", "floor", "symmetric"] = "spread"
    """A target y becomes y(1 − v) + v/classes (`spread`), y(1 − v) + v (`floor`), or y(1 − 2v) + v (`symmetric`)."""
    over_classes: Literal["sum", "mean"] = "sum"
    """Whether a sigmoid loss is the `sum` or the `mean` over classes."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments of your own loss, or `alpha` (0.25) and `gamma` (2) of the focal one."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Distill(Section):
    SHORT_FORMS = ({"type": "string"}, {"type": "null"})

    teacher: Text | None = None
    """A run folder or `hf-hub:OWNER/NAME` to learn from. A bare name for `distill` sets it."""
    weight: Share = 0.5
    """The share of the loss that is the divergence from the teacher. The labels have the rest."""
    temperature: Positive = 2.0
    """Both networks' logits are divided by it."""

    @model_validator(mode="before")
    @classmethod
    def _from_teacher(cls, value: Any) -> Any:
        return {"teacher": value} if value is None or isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        if self.teacher is None and any(getattr(self, key) != one.default for key, one in Distill.model_fields.items()):
            raise ValueError("it has no effect without a `teacher`")
        return self


class Classify(Section):
    loss: Annotated[Several[LossTerm], Field(min_length=1)] = (LossTerm(),)
    """A loss, or a list of them to sum."""
    label_smoothing: Momentum = 0.1
    """The share of each label that is spread over all classes."""
    class_weights: Literal["balanced"] | dict[str, NonNegative] | tuple[NonNegative, ...] | None = None
    """`balanced` (inverse to class size), class names mapped to weights (others get 1), or one weight per class."""
    fit_head: Auto | bool = "auto"
    """Fit the head on frozen features before step 0. `auto`: for a pretrained network with a new, linear head."""
    fit_head_samples: Count = 5000
    """The most training images that the head is fitted on, though never fewer than one per class."""
    rebase_norms: bool = True
    """While fitting the head, give BatchNorm layers the new data's statistics, with weights that undo the change."""
    distill: Distill = Distill()


class ClassifyRecipe(Recipe):
    READS = (*ONE_VIEW, *PER_IMAGE, *MIXING, *SEARCHING, *TEACHING, "augment.size", "evaluate.top_k")
    MODEL_PATHS = ("classify.distill",)

    classify: Classify = Classify()

    def with_task_autos(self) -> Self:
        return self.changed(augment=autos(self.augment, crop="center")) if BACKBONE in self.model.freeze else self

    def teachers(self) -> Sequence[str]:
        return [teacher] if (teacher := self.classify.distill.teacher) else []

    def named_code(self) -> dict[str, str]:
        losses = {f"classify.loss.{place}.name": term.name for place, term in enumerate(self.classify.loss)}
        return super().named_code() | {key: name for key, name in losses.items() if names_code(name)}
