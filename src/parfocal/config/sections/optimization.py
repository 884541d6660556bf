"""The sections `optimizer`, `schedule`, `weight_decay_schedule` and `ema`."""

from typing import Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from parfocal.config.sections.fields import (
    Auto,
    Code,
    Duration,
    Momentum,
    NonNegative,
    Patterns,
    Positive,
    Section,
    Several,
    Share,
)
from parfocal.core.callables import names_code

OptimizerName = Literal["sgd", "nesterov", "adam", "adamw", "rmsprop", "lamb", "lars"]


class Rule(Section):
    match: Patterns
    """The parameters that the rule covers."""
    lr_scale: NonNegative | None = None
    """Multiplies their learning rate."""
    decay_scale: NonNegative | None = None
    """Multiplies their weight decay, even if `no_decay` covers them."""


class Clip(Section):
    SHORT_FORMS = ({"type": "number"}, {"type": "null"})

    norm: Positive | None = None
    """The largest L2 norm of the gradient. A bare number for `clip` sets it."""
    scope: Literal["global", "group", "tensor"] = "global"
    """One `global` norm, one for each `group` of parameters with equal multipliers, or one per `tensor`."""
    max_factor: Positive = 1.0
    """The most that a gradient is multiplied by. Above 1, a small gradient is scaled up toward `norm`."""

    @model_validator(mode="before")
    @classmethod
    def _from_norm(cls, value: Any) -> Any:
        return {"norm": value} if value is None or type(value) in (int, float) else value


class Optimizer(Section):
    name: OptimizerName | Code = "adamw"
    """`sgd`, `nesterov`, `adam`, `adamw`, `rmsprop`, `lamb`, `lars`, or your own as `package.module:callable`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments of your own optimizer, which gets the parameter groups first."""
    lr: Auto | NonNegative = "auto"
    """The peak learning rate. `auto` is the optimizer's usual rate, lowered for pretrained weights. The usual rate
    of your own is the default of its `lr` argument."""
    weight_decay: Auto | NonNegative = "auto"
    """`auto` is 0.05 for AdamW, 0.02 for LAMB, 0 for Adam and 1e-4 for the others. For your own it is the default of
    its `weight_decay` argument, else 0."""
    momentum: Momentum = 0.9
    """For SGD, Nesterov, RMSprop and LARS."""
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    """For Adam, AdamW and LAMB."""
    alpha: Momentum = 0.99
    """RMSprop's smoothing of squared gradients."""
    eps: Positive = 1e-8
    """Added to denominators."""
    trust: Positive = 0.001
    """LARS's trust coefficient."""
    no_decay: Auto | Patterns = "auto"
    """Parameters without weight decay. `auto` is biases, norms and what the model itself exempts; `[]` is none."""
    rules: Several[Rule] = ()
    """Multipliers by name. For each multiplier, the first rule that covers a parameter and sets it wins."""
    layer_decay: Auto | Share = 1.0
    """Each layer's rate is this times that of the layer after it. `auto` is 1, unless the task chooses."""
    clip: Clip = Clip()

    @property
    def is_users(self) -> bool:
        return names_code(self.name)

    @model_validator(mode="after")
    def _each_key_is_read(self) -> Self:
        if self.args and not self.is_users:
            raise ValueError(f"`args` is for an optimizer of your own; {self.name} is set by the keys beside it")
        for key in ("lr", "weight_decay"):
            if key in self.args:
                raise ValueError(f"set optimizer.{key} in the place of args.{key}, so that it follows its schedule")
        for key in ("momentum", "betas", "alpha", "eps", "trust") if self.is_users else ():
            if (value := getattr(self, key)) != (default := type(self).model_fields[key].default):
                shown = list(default) if isinstance(default, tuple) else default
                raise ValueError(
                    f"{self.name} gets only `args`, so put {key}={value} there and leave optimizer.{key} at {shown}"
                )
        return self


class Curve(Section):
    kind: Literal["cosine", "linear", "polynomial", "exponential", "step", "constant"] = "cosine"
    """`cosine`, `linear`, `polynomial`, `exponential`, `step` or `constant`."""
    per: Literal["update", "epoch"] = "update"
    """Move with each `update`, or once an `epoch`."""
    final: NonNegative = 0.0
    """Where a cosine, linear or polynomial curve ends, as a multiple of the value it acts on."""
    final_value: NonNegative | None = None
    """The same as an absolute value, which takes the place of `final`."""
    power: Positive = 1.0
    """The exponent of a polynomial curve."""
    gamma: Positive = 0.1
    """The factor of a step curve at each drop, and of an exponential curve over each `every`."""
    every: Duration | None = None
    """The time between drops. Default for an exponential curve: its whole span."""
    milestones: Several[Duration] = ()
    """The times of a step curve's drops, counted from the start of the run."""

    @model_validator(mode="after")
    def _drops_are_given(self) -> Self:
        if self.kind == "step" and self.every is None and not self.milestones:
            raise ValueError("a step curve needs `milestones` or `every`")
        return self


class Window(Curve):
    begin: Duration | None = None
    """When the window starts to act. Default: where the one before it ends."""
    end: Duration = "100%"
    """When its curve stops moving."""
    origin: Duration | None = None
    """Where the curve's own clock starts. Default: `begin`."""
    span: Duration | None = None
    """How long the curve takes from start to final. Default: from `origin` to `end`."""
    start: NonNegative = 1.0
    """Where the curve starts, as a multiple of the value it acts on."""
    start_value: NonNegative | None = None
    """The same as an absolute value, which takes the place of `start`."""
    at_least: NonNegative = 0.0
    """An absolute value that its result never falls below."""
    restarts: bool = False
    """Start the curve again after each `span`."""
    hold: bool = True
    """After `end`, keep the last effect; or, if false, have none."""


class Schedule(Curve):
    SHORT_FORMS = ({"type": "string"}, {"type": "array", "items": {"$ref": "#/$defs/Window"}})

    warmup: Duration = "5%"
    """The length of a linear warm-up before the curve."""
    warmup_start: NonNegative = 0.01
    """Where the warm-up starts, as a multiple of the peak."""
    windows: Several[Window] = ()
    """Curves that follow or overlap each other, in place of all the keys above. Each acts on the result so far,
    and takes the keys from `kind` to `milestones` too."""

    @model_validator(mode="before")
    @classmethod
    def _from_kind_or_windows(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else {"windows": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        changed = [key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default]
        if self.windows and changed != ["windows"]:
            raise ValueError(f"`{changed[0]}` has no effect beside `windows`; set it inside a window")
        return self


class WeightDecaySchedule(Schedule):
    kind: Literal["cosine", "linear", "polynomial", "exponential", "step", "constant"] = "constant"
    """The shape of the curve. The other keys are those of `schedule`."""
    warmup: Duration = 0
    """The length of a linear warm-up before the curve."""


class Ema(Section):
    SHORT_FORMS = ({"type": "number"}, {"type": "boolean"}, {"type": "null"})

    decay: Momentum = 0.0
    """The share of the weight average that each step keeps; 0 keeps no average. A bare number for `ema` sets it."""
    warmup: bool = True
    """Cap the decay at (1 + t) / (10 + t), so that the first weights are soon forgotten."""
    buffers: Literal["average", "copy"] = "average"
    """`average` BatchNorm statistics too, or `copy` them."""

    @model_validator(mode="before")
    @classmethod
    def _from_decay(cls, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return {"decay": 0.9998 if value else 0.0}
        return {"decay": value} if isinstance(value, int | float) else value
