"""The section `execution`: how the work is laid out. None of it changes what is computed."""

from typing import Annotated

from pydantic import AfterValidator

from parfocal.recipe.fields import Auto, Count, Section


def _device(name: str) -> str:
    kind, colon, index = name.partition(":")
    if kind not in ("auto", "cuda", "mps", "xpu", "cpu") or (colon and (kind == "auto" or not index.isdecimal())):
        raise ValueError("choose auto, cuda, mps, xpu or cpu, with an index if you like (cuda:1)")
    return name


class Execution(Section):
    device: Annotated[str, AfterValidator(_device)] = "auto"
    """`cuda`, `mps`, `xpu` or `cpu`. `auto` is the accelerator if there is one."""
    micro_batch: Auto | Count = "auto"
    """Samples in one forward and backward pass. `auto` is the most that fit and respect `train.norm_batch`."""
