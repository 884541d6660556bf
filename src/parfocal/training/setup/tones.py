"""`data.white_level` and `data.background`, chosen once from a sample of the training images."""

from dataclasses import asdict, replace
from functools import partial

from parfocal.config.sections.fields import autos
from parfocal.core.messages import log
from parfocal.core.seeding import borrowed_globals, numpy_random
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import USUAL_TONES, Tones, depends_on_tones, detached
from parfocal.data.decode.tones import Look, tones_for
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.training.setup.request import BuildRequest, R

_MOST_OPENED = 256
_MOST_DECODED = 64


def with_tones(request: BuildRequest[R]) -> BuildRequest[R]:
    """The request has the usual ones, or those of its starting model. A stored run keeps what it has."""
    if request.asked is None or not autos(request.asked.data, **asdict(USUAL_TONES)):
        return request
    splits, group = request.open_splits(), request.process_group
    sample = partial(looks_of, splits.train)
    looks = sample() if group is None else group.from_main(sample)
    chosen = autos(request.asked.data, **asdict(tones_for(looks, request.preprocessing.tones)))
    recipe = request.recipe.changed(data=chosen)
    preprocessing = Preprocessing.from_recipe(recipe.data)
    if said := _sentence(preprocessing.tones, looks):
        log.info(said)
    return replace(request, recipe=recipe, preprocessing=preprocessing, splits=splits)


def looks_of(images: Dataset) -> list[Look]:
    """Of an ordinary image only the header is read."""
    looks: list[Look] = []
    with borrowed_globals(0):  # a user's own Dataset may draw
        for index in numpy_random(0, "tones").permutation(len(images))[:_MOST_OPENED].tolist():
            try:
                with images.open(index) as image:
                    if depends_on_tones(image):
                        looks.append(Look.at(detached(image, 3)))
            except MemoryError:
                raise
            except Exception:  # whoever trains on it meets the same fault, and reports it
                continue
            if len(looks) == _MOST_DECODED:
                break
    return looks


def _sentence(tones: Tones, looks: list[Look]) -> str:
    parts = []
    if any(look.peak for look in looks):
        parts.append(f"In 16-bit images, {tones.white_level} is white (data.white_level).")
    if any(look.outline for look in looks):
        name = {(255, 255, 255): "white", (0, 0, 0): "black"}.get(tones.background, list(tones.background))
        parts.append(f"Transparent images are laid over {name} (data.background).")
    return " ".join(parts)
