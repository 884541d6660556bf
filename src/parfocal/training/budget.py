"""`train.budget`: from the time that is left to a number of steps."""

import bisect
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from parfocal.config.durations import Clock
from parfocal.config.recipe import REPORTED_IMAGES, Recipe
from parfocal.core.contracts import TRAINED
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log, quiet
from parfocal.distributed.mesh import Mesh
from parfocal.execution.executor import Executor
from parfocal.execution.runner import EvalLoader
from parfocal.models.out_of_distribution import MOST_IMAGES
from parfocal.prediction.heat_maps import REPORTED_LEVELS, REPORTED_MAPS, passes
from parfocal.training.setup.assembly import Assembly, assemble_resolved

_WARM_UP = 2
_TIMED_SHARE, _FEWEST_TIMED, _MOST_TIMED = 0.03, 2, 50
"""Of the time that is left, in steps."""
_EVALUATED = 64
_SECONDS_TO_END = 2.0
"""For the last checkpoint, and the charts of the report."""


def steps_within(deadline: float, assembly: Assembly, mesh: Mesh, eval_loader: EvalLoader) -> int:
    """As many as leave time for the evaluations, the test and the report. Every process calls this."""
    splits, recipe, group = assembly.splits, assembly.recipe, mesh.process_group
    with quiet():  # a second network, as timing trains it
        spare = assemble_resolved(recipe, splits=splits, trust_code=True).with_steps(_WARM_UP + _MOST_TIMED)
    spare.task.network.load_state_dict(assembly.task.network.state_dict())
    executor = Executor(spare.task, spare.profile, spare.optimization, mesh, recipe.seed)
    some = splits.train.subset(np.arange(min(len(splits.train), _EVALUATED * group.size)))
    start = time.time()
    for _ in executor.runner(TRAINED, replace(eval_loader, skipped=set())).outputs(some, "timing"):
        pass
    per_image = (time.time() - start) / len(some)
    validated = sum(map(len, splits.val.values()))
    evaluation = per_image * validated * len(assembly.task.candidates)
    reported = min(validated, REPORTED_IMAGES) + REPORTED_MAPS * passes(REPORTED_LEVELS) * bool(validated)
    calibrated = (min(validated, MOST_IMAGES) + min(len(splits.train), MOST_IMAGES)) * (
        recipe.evaluate.calibrate is True
    )
    alone = per_image * group.size * (len(splits.test or ()) + calibrated + recipe.log.report * reported)
    end = deadline - alone - evaluation * bool(recipe.evaluate.at_start) - _SECONDS_TO_END
    least = (_WARM_UP + 2 * _FEWEST_TIMED) * 3 * per_image * recipe.train.batch + evaluation
    if group.from_main(lambda: end - time.time() < least):
        return _announced(0, group.from_main(lambda: end - time.time()), recipe)
    step = _seconds_per_step(executor, spare, eval_loader, end)

    def seconds(steps: int) -> float:
        every = Clock(assembly.clock.epoch, steps).steps(recipe.evaluate.every) or steps or 1
        return steps * step + -(-steps // every) * evaluation

    def longest() -> int:
        left = end - time.time() - step  # the first is slow
        return max(0, bisect.bisect(range(max(1, int(left / step))), left, key=seconds) - 1)

    return _announced(group.from_main(longest), 0, recipe)


def _seconds_per_step(executor: Executor, assembly: Assembly, eval_loader: EvalLoader, end: float) -> float:
    group, times = executor.mesh.process_group, [time.time()]
    load = partial(assembly.load, eval_loader.loader)
    with closing(executor.batches(load, range(assembly.clock.total))) as batches:
        for batch in batches:
            executor.step(batch)
            executor.read()  # which waits for the device
            times.append(time.time())
            is_enough = len(times) > _WARM_UP + _FEWEST_TIMED and times[-1] - times[0] > _TIMED_SHARE * (end - times[0])
            if group.highest(is_enough)[0]:
                break
    return float(np.diff(times)[_WARM_UP:].mean())


def _announced(steps: int, spare_seconds: float, recipe: Recipe) -> int:
    if not steps and not (recipe.evaluate.at_start or recipe.data.unlabelled):
        raise BadInputError("train.budget is over before the first step. Raise it.")
    if spare_seconds < 0:
        log.warning(
            f"Even without a step of training, the run needs about {-spare_seconds:,.0f} s beyond train.budget."
        )
    return steps
