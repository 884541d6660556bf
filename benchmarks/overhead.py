"""The engine beside a bare loop on the same network and batch, as `parfocal doctor` times them."""

from measuring import device

from parfocal.alignment.speed import beside_a_plain_loop
from parfocal.config.loader import load_recipe
from parfocal.distributed.process_group import alone


def overhead(recipe, updates):
    """The quartiles of the engine's speed over the bare loop's."""
    with alone(device().type) as process_group:
        return beside_a_plain_loop(load_recipe(recipe), process_group, updates).ratios
