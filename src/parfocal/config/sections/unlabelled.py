"""The section `unlabelled`."""

from collections.abc import Iterator

from pydantic import Field, JsonValue

from parfocal.config.sections.fields import Count, Section
from parfocal.core.callables import names_code


class Unlabelled(Section):
    teacher: dict[str, JsonValue] = Field(default_factory=dict)
    """Recipe keys for the teacher's own run, as in `unlabelled.teacher.model.name=convnext_tiny`. Default: it is chosen
    as `model.name=auto` chooses."""
    samples: Count | None = None
    """The most images of `data.unlabelled` to use. Default: all, or as many as `train.budget` allows."""
    compare: bool = True
    """Also train the student on the labelled images alone. If that does better, it teaches, or is the run's model."""

    @property
    def teachers_weights(self) -> str | None:
        """Those that it starts from, if they are named."""
        model = self.teacher.get("model")
        return named if isinstance(model, dict) and isinstance(named := model.get("pretrained"), str) else None

    def named_code(self) -> dict[str, str]:
        return dict(_code_in(self.teacher, "unlabelled.teacher"))


def _code_in(value: JsonValue, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and names_code(value):
        yield key, value
    for name, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _code_in(item, f"{key}.{name}")
