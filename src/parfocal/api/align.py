"""`align`."""

from parfocal.alignment.job import AlignmentJob, AlignResult
from parfocal.api.recipes import AnySource, recipe_from
from parfocal.config.draft import Overrides
from parfocal.config.sections.execution import check_device_option
from parfocal.core.errors import BadInputError
from parfocal.distributed.launcher import run_job


def align(
    source: AnySource,
    overrides: Overrides = (),
    *,
    updates: int = 3,
    reference_device: str | None = None,
    trust_code: bool = False,
) -> AlignResult:
    """Make a few steps in the recipe's `execution` and in a plain PyTorch loop, and compare them tensor by tensor.

    The loop runs on the layout's own device, or on `reference_device`: `cpu` compares a GPU with the CPU.
    """
    if updates < 1:
        raise BadInputError(f"--updates should be at least 1, not {updates}.")
    check_device_option("--reference-device", reference_device)
    recipe = recipe_from(source, overrides, trust_code=trust_code)
    job = AlignmentJob(recipe, updates, reference_device, trust_code)
    return run_job(job, recipe.execution, job.check)
