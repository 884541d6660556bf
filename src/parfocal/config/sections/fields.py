"""The base of every recipe section, and the kinds of value that recur in them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from parfocal.config.durations import parse_duration
from parfocal.core.callables import names_code

T = TypeVar("T")

_WORDS_FOR_BOOLEANS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class Section(BaseModel):
    """Frozen, validated settings. The text under a field is its documentation, in editors and in the manual."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    SHORT_FORMS: ClassVar[Sequence[Any]] = ()
    """JSON Schemas of what a file may hold in the place of the mapping."""

    @field_validator("*", mode="before")
    @classmethod
    def _keep_booleans_apart(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if bool in (annotation, *get_args(annotation)):
            return _WORDS_FOR_BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
        if isinstance(value, bool):  # pydantic would take it for 0 or 1
            raise ValueError("it is not a switch, so true and false mean nothing here")
        return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else (value,)


def _duration(value: int | str) -> int | str:
    if parse_duration(value).seconds:
        raise ValueError("clock time would make the result depend on the machine; count steps or epochs")
    return value


def _interval(value: int | str) -> int | str:
    amount = parse_duration(value)
    if amount.seconds and amount.counts_steps:
        raise ValueError("give clock time or steps, not both")
    return value


def _clock_time(value: Any) -> Any:
    with suppress(ValueError):
        if (amount := parse_duration(value)).seconds > 0 and not amount.counts_steps:
            return value
    raise ValueError("write a time with its unit, such as '10 ms', '90 s', '5 min' or '2 h'")


def _file_size(value: Any) -> Any:
    with suppress(ValueError):
        if str(value).strip()[-1:].isalpha() and in_bytes(value):
            return value
    raise ValueError("write a size with its unit, such as '5 MB'")


def in_bytes(size: str) -> int:
    return TypeAdapter(ByteSize).validate_python(size)


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("give the smaller number first")
    return pair


def _code(value: str) -> str:
    if not names_code(value):
        raise ValueError("write package.module:callable")
    return value


Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_ordered)]
AreaRange = Annotated[tuple[Share, Share], AfterValidator(_ordered)]
Text = Annotated[str, Field(min_length=1)]
Code = Annotated[str, AfterValidator(_code)]
Duration = Annotated[int | str, AfterValidator(_duration)]
Interval = Annotated[int | str, AfterValidator(_interval)]
ClockTime = Annotated[str, BeforeValidator(_clock_time)]
FileSize = Annotated[str, BeforeValidator(_file_size)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""A list, which may be written as its only item."""
Patterns = Several[Text]


def autos(section: Section, **choices: Any) -> dict[str, Any]:
    """The choices for those of the section's keys that are still `auto`."""
    return {key: value for key, value in choices.items() if getattr(section, key) == "auto"}


def decided(value: T | Auto) -> T:
    """A setting of a resolved recipe, where `auto` has been replaced."""
    assert value != "auto", "the recipe has not been resolved"
    return value
