"""The section `execution`: how the work is laid out. None of it changes what is computed, beyond rounding."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from parfocal.config.sections.fields import Auto, Count, Patterns, Positive, Section
from parfocal.core.errors import BadInputError, suggestion

PrecisionName = Literal["fp32", "bf16", "fp16"]

FAST_PATHS = (
    "class_token",
    "feature_cache",
    "channels_last",
    "conv_norm",
    "squeeze_excite",
    "relu6",
    "cpu_half",
    "cpu_convolution",
    "cpu_linear",
    "synced_norm",
)


def check_device_name(name: str) -> str:
    kind, colon, index = name.partition(":")
    if kind not in ("auto", "cuda", "mps", "xpu", "cpu") or (colon and (kind == "auto" or not index.isdecimal())):
        raise ValueError("choose auto, cuda, mps, xpu or cpu, with an index if you like (cuda:1)")
    return name


def check_device_option(option: str, name: str | None) -> None:
    """For a device that a command's option names, and not a recipe."""
    try:
        check_device_name(name or "auto")
    except ValueError as error:
        raise BadInputError(f"{option} cannot be {name!r}: {error}.") from error


def _check_fast_paths(switches: dict[str, bool]) -> dict[str, bool]:
    for name in switches:
        if name in ("compile", "recompute", "shard", "pipeline", "precision"):
            raise ValueError(f"{name} has a key of its own, execution.{name}")
        if name not in FAST_PATHS:
            raise ValueError(
                f"no fast path is called {name!r}.{suggestion(name, FAST_PATHS)} There are {', '.join(FAST_PATHS)}"
            )
    return switches


class Half(Section):
    weights: bool = False
    """Store the weights in half precision, but for those of norm layers. None of `half` acts under fp32."""
    master_weights: bool = True
    """Keep fp32 copies of half weights for the optimizer. Without them, small updates are rounded away."""
    gradients: bool = False
    """Add up the micro-batches' gradients in half precision."""
    optimizer_state: bool = False
    """Store momentum in half precision. Second moments stay in fp32, where they can still decay."""
    never: Patterns = ()
    """Modules that keep fp32 weights and compute in fp32."""
    always: Patterns = ()
    """Modules that get half weights and compute in half, their softmax and layer norms too."""


class LossScale(Section):
    SHORT_FORMS = ({"type": "number"}, {"const": "dynamic"})

    initial: Positive = 65536.0
    """What the loss is multiplied by under fp16. A bare number for `loss_scale` is a fixed scale."""
    dynamic: bool = True
    """Let the scale follow the overflows."""
    maximum: Positive = 2.0**24
    """The scale never grows past this."""
    growth: Annotated[float, Field(ge=1)] = 2.0
    """Its factor after `growth_interval` clean steps in a row."""
    growth_interval: Count = 2000
    """That number of steps."""
    backoff: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Its factor after `backoff_after` overflows in a row. Every overflow skips its step."""
    backoff_after: Count = 1
    """That number of overflows."""

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        if value == "dynamic":
            return {}
        return {"initial": value, "dynamic": False} if type(value) in (int, float) else value


class Centers(Section):
    precision: Literal["fp32", "bf16"] = "fp32"
    """How a recognition run stores its class centres and their optimizer state. `bf16` is rounded stochastically."""
    host: bool = False
    """Keep them in host memory, and move only the sampled rows to the device."""

    @property
    def itemsize(self) -> int:
        return 2 if self.precision == "bf16" else 4


class Execution(Section):
    device: Annotated[str, AfterValidator(check_device_name)] = "auto"
    """`cuda`, `mps`, `xpu` or `cpu`. `auto` is the accelerator if there is one."""
    processes: Count = 1
    """Processes on this machine, launched for you. Under `torchrun`, its count is used."""
    precision: Auto | PrecisionName = "auto"
    """`fp32`, `bf16` or `fp16`. `auto` is half precision on a GPU or CPU that is faster with it, else fp32."""
    half: Half = Half()
    loss_scale: LossScale = LossScale()
    centers: Centers = Centers()
    micro_batch: Auto | Count = "auto"
    """Samples in one forward and backward pass. `auto` is the most that fit and respect `train.norm_batch`."""
    recompute: Auto | bool | Count | Patterns = "auto"
    """Recompute activations in the backward pass: true for all blocks, n for every n-th, or module patterns. `auto` is
    true only where one group of `train.norm_batch` would not fit otherwise."""
    shard: bool | Literal["host"] | Count = False
    """Shard weights, gradients and optimizer state: over all replicas, inside each `host`, or in groups of n."""
    pipeline: Count | Patterns = ()
    """The modules that start the second and later stages; or a number of stages to balance."""
    pipeline_schedule: Literal["1f1b", "gpipe"] = "1f1b"
    """`1f1b` or `gpipe`. 1F1B holds the activations of fewer micro-batches at a time."""
    compile: bool = False
    """Use `torch.compile`."""
    fast_paths: bool | Annotated[dict[str, bool], AfterValidator(_check_fast_paths)] = True
    """`false` turns off Parfocal's own kernels and shortcuts, so that each module is called as it is written.
    `{class_token: false}` turns off only those named."""

    def uses(self, transform: str) -> bool:
        """False for a fast path that is turned off."""
        if isinstance(self.fast_paths, bool):
            return self.fast_paths or transform not in FAST_PATHS
        return self.fast_paths.get(transform, True)
