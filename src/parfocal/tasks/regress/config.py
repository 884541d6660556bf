"""The recipe of a regression model."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from parfocal.config.recipe import Recipe
from parfocal.config.sections.augment import Augment
from parfocal.config.sections.fields import Auto, Count, Positive, Section, autos
from parfocal.config.task_keys import ONE_VIEW, PER_IMAGE, SEARCHING, TEACHING
from parfocal.models.freeze import BACKBONE


class Regress(Section):
    loss: Literal["huber", "l1", "l2"] = "huber"
    """`huber` is squared for small errors and linear for large ones, so that a wrong value cannot take over. `l1`
    aims at the median, and `l2` at the mean."""
    huber_delta: Positive = 1.0
    """Where it turns linear, in units of the target's spread."""
    decimal: Auto | Literal["point", "comma"] = "auto"
    """The decimal mark in tables: `point` or `comma`. `auto` is what each column shows."""
    fit_head: Auto | bool = "auto"
    """Fit the head on frozen features before step 0. `auto`: for a pretrained network with a new, linear head."""
    fit_head_samples: Count = 5000
    """The most training images that the head is fitted on."""


class RegressRecipe(Recipe):
    DEFAULTS: ClassVar = {"evaluate": {"metric": "auto"}}
    READS = (*ONE_VIEW, *PER_IMAGE, *SEARCHING, *TEACHING)
    SECTION_ACTS_ON_TRAINED = True

    regress: Regress = Regress()

    @model_validator(mode="after")
    def _has_no_classes(self) -> Self:
        if self.data.multi_label is True:
            raise ValueError(
                "data.multi_label is for classes. For several targets, list them in data.table.label_column"
            )
        if self.data.balance:
            raise ValueError("data.balance evens out classes, and regression has none")
        return self

    def with_task_autos(self) -> Self:
        """A crop changes how large and how many things look, which is often the target, so none is made unasked."""
        if self.augment.shapes_crop(Augment()):
            return super().with_task_autos()
        crop = "center" if BACKBONE in self.model.freeze else "whole"
        return super().with_task_autos().changed(data=self.data.uncropped(), augment=autos(self.augment, crop=crop))
