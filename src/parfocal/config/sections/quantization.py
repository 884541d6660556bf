"""The section `quantization`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from parfocal.config.sections.fields import Auto, Duration, NonNegative, Patterns, Positive, Probability, Section, Share

QUANTIZERS = "quantization"
"""The module that holds a quantized network's ranges."""


def _bits(bits: int) -> int:
    if not (2 <= bits <= 8 or bits == 16):
        raise ValueError("choose 2 to 8 bits, or 16")
    return bits


Bits = Annotated[int, AfterValidator(_bits)]
Profile = Literal["fast", "portable", "symmetric", "power-of-two"]
RangeMethod = Literal["minmax", "histogram", "mse"]


class Calibration(Section):
    samples: Annotated[int, Field(ge=2)] = 320
    """How many training images to use. A fifth of them, and at most 64, are held out to judge each step by."""
    equalize: Auto | bool = "auto"
    """Even out the channels' ranges. `auto`, here and below: if it helps."""
    rounding: Auto | bool = "auto"
    """Round each weight so as to make up for the errors of the others."""
    bias: Auto | bool = "auto"
    """Move each bias until its channel has the float network's mean."""
    bias_rate: Auto | Share = "auto"
    """The share of that difference by which each batch moves it. `auto` averages over 64 images."""


class Training(Section):
    freeze_norms: Literal["auto", "jacinto"] | Duration = "auto"
    """When BatchNorm statistics stop moving. `jacinto` is after half the epochs less one, and at least 3. So is
    `auto`, but it is 0 for trained depthwise networks with under 6 bits, unless all scales are per channel."""
    freeze_ranges: Literal["auto", "jacinto"] | Duration = "auto"
    """When the ranges stop moving. `jacinto` is after half the epochs and one more, and at least 5. `auto` is that,
    or 0 in the same case, unless they are learned."""
    range_momentum: Probability = 0.05
    """The share of the way that each step moves a range toward that of its batch."""
    range_lr: Positive | None = None
    """Learn the ranges by their gradient instead, at this peak rate. It follows `schedule`."""
    range_decay: NonNegative = 0.0
    """Weight decay of learned ranges, which draws them back to their calibrated values."""


class Quantization(Section):
    SHORT_FORMS = ({"type": "string"},)

    profile: Profile = "fast"
    """`fast`, `portable`, `symmetric` or `power-of-two`. A bare name for `quantization` sets it. The default follows
    `--target`, and is `portable` if you set the bits or `signed_storage`."""
    weight_bits: Auto | Bits = "auto"
    """2 to 8, or 16. `auto` is 8, and 7 for `fast`."""
    activation_bits: Bits = 8
    """2 to 8, or 16."""
    granularity: Auto | Literal["tensor", "channel", "depthwise"] = "auto"
    """One weight scale per `tensor`, per `channel`, or per channel in `depthwise` layers only. `auto` is `tensor` for
    `power-of-two`, else `channel`. In training a depthwise network with under 6 bits, `tensor` becomes `depthwise`."""
    ranges: Auto | RangeMethod = "auto"
    """`minmax`; a `histogram` less 0.01 % at each end; or `mse`, the least squared error. `auto` tries all."""
    bias_limit: Literal["none", "saturate", "rescale"] = "none"
    """For accelerators with narrow biases: `saturate` them, or `rescale` the weights until they fit."""
    bias_bits: Annotated[int, Field(ge=8, le=31)] = 16
    """The width that `bias_limit` keeps to."""
    signed_storage: bool = False
    """Store all symmetric tensors as int8 with zero point 0, and not as uint8 with 128. Some toolchains want that, and
    ONNX Runtime may then run fewer layers as integers."""
    keep_float: Patterns = ()
    """Layers that stay in float."""
    max_drop: Annotated[float, Field(ge=0, lt=1)] | None = None
    """For `quantize`: the most that the main metric may fall, as a fraction; or that an error may grow, as a
    fraction of itself. Sensitive layers stay in float to meet it. `null` is about one point."""
    calibration: Calibration = Calibration()
    training: Training = Training()

    @model_validator(mode="before")
    @classmethod
    def _from_profile(cls, value: Any) -> Any:
        return {"profile": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _fast_cannot_overflow(self) -> Self:
        is_usual = (self.weight_bits, self.activation_bits, self.signed_storage) == ("auto", 8, False)
        if "profile" not in self.model_fields_set and not is_usual:
            vars(self)["profile"] = "portable"
        if self.profile == "fast" and (self.may_saturate or self.widest > 8):
            raise ValueError("`fast` allows 7 × 8 bits, as more would overflow on AVX2; use profile=portable")
        return self

    @property
    def bits_of_weights(self) -> int:
        return (7 if self.profile == "fast" else 8) if self.weight_bits == "auto" else self.weight_bits

    @property
    def widest(self) -> int:
        return max(self.bits_of_weights, self.activation_bits)

    @property
    def may_saturate(self) -> bool:
        """Whether two products of unsigned activations and signed weights can exceed 16 bits."""
        return self.bits_of_weights + self.activation_bits > 15

    @property
    def is_signed(self) -> bool:
        """Whether symmetric tensors are stored as int8."""
        return self.signed_storage or self.profile == "symmetric"

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """What decides the integers, once the ranges are known."""
        narrow = (self.bias_limit, self.bias_bits)
        return self.profile, self.bits_of_weights, self.activation_bits, self.scope, self.keep_float, narrow

    @property
    def scope(self) -> str:
        if self.granularity != "auto":
            return self.granularity
        return "tensor" if self.profile == "power-of-two" else "channel"
