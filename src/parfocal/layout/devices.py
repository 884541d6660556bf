"""Finding devices, and what each is good at."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from parfocal.config.sections.execution import PrecisionName
from parfocal.core.errors import BadInputError


def device_count(kind: str) -> int:
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    return int(getattr(torch, kind).device_count())


def find_device(name: str, processes: int = 1, local_rank: int = 0) -> torch.device:
    """The device of one of this machine's `processes`. With several, they take consecutive indices."""
    if name == "auto":
        name = next((kind for kind in ("cuda", "xpu", "mps") if device_count(kind)), "cpu")
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    first, present = int(index or 0), device_count(kind)
    if not present:
        raise BadInputError(f"execution.device: this machine has no {kind} device. Use execution.device=cpu or auto.")
    if first + processes > present:
        raise BadInputError(
            f"execution.device={name} with {processes} process(es) needs {first + processes} {kind} devices, and this "
            f"machine has {present}. Lower execution.processes or the index, or use execution.device=cpu."
        )
    return torch.device(kind, first + local_rank)


def choose_precision(name: str, device: torch.device) -> PrecisionName:
    match name:
        case "fp32" | "bf16" | "fp16":
            return name
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    return "bf16" if device.type == "xpu" else "fp32"


def holds_back_steps(device: torch.device) -> bool:
    """Whether its fused optimizers heed `found_inf`. On MPS they do only since PyTorch 2.13 (pytorch#186360)."""
    return device.type != "mps" or torch.__version__ >= "2.13"


def device_memory(device: torch.device) -> int | None:
    """Bytes. The total and not what is free, so that every process, and every resume, comes to the same layout."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type in ("cuda", "xpu"):
        return int(getattr(torch, device.type).get_device_properties(device).total_memory)
    return None


def device_name(device: torch.device) -> str:
    return str(getattr(torch, device.type).get_device_name(device)) if device.type in ("cuda", "xpu") else device.type


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make the device current, let cuDNN pick its fastest kernels, and keep fp32 from meaning TF32."""
    if device.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(device.index)
    if device.type != "cuda":
        yield
        return
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        yield
