"""Images are cropped and flipped only where the training images show that it does no harm."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from parfocal.config.draft import Draft
from parfocal.core.in_memory import is_in_memory
from parfocal.core.messages import log, quiet
from parfocal.core.seeding import borrowed_globals, derive_seed
from parfocal.data.batches import Transform
from parfocal.data.dataset import Dataset
from parfocal.data.decode.pixels import Decoded, Pixels, decode_pixels
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.crops import CenterCrop
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.architectures.face_networks import is_face_network
from parfocal.models.building import build_network, output_width
from parfocal.models.handcrafted import HandcraftedFeatures
from parfocal.models.heads import Embeddings, head_modules
from parfocal.models.memory_format import to_channels_last
from parfocal.training.setup.defaults import autos, uncropped
from parfocal.training.setup.linear_probe import MOST_CLASSES, SAMPLES, Sample
from parfocal.training.setup.request import BuildRequest
from parfocal.training.setup.separability import Verdict, judge

_CROP_SETTINGS = ("crop_area", "crop_ratio", "padding")
_LEAST_AREA = {"flip": 0.6, "crop": 0.8, "own frame": 0.8}
"""Two classes that mirror each other and that the probe cannot tell apart give 0.5. But much of a class can lie at
the border, too small for the probe to see, while the rest is told apart quite well."""
_DESCRIBED_SAMPLES = 1500
_IDENTITIES, _IMAGES_OF_AN_IDENTITY = 24, 5


@dataclass(frozen=True)
class _Views:
    """The whole image, then what each question makes of it."""

    whole: Preprocessing
    evaluation: Preprocessing
    crop: Transform
    questions: list[str]
    seed: int

    def __call__(self, image: Image.Image) -> list[Pixels]:
        shrink = CenterCrop(self.evaluation, scaled_decode=True).shrink(image) // 2  # a crop needs more detail
        picture = Decoded(decode_pixels(image, self.whole.channels, max(1, shrink)))
        (whole,) = self.whole(picture)
        changes: dict[str, Transform] = {
            "flip": lambda _: (whole[:, ::-1],),
            "crop": self.crop,
            "own frame": self.evaluation,
        }
        with borrowed_globals(derive_seed(self.seed, "framing", zlib.crc32(whole.tobytes()))):
            return [whole, *(changes[name](picture)[0] for name in self.questions)]


def with_crop_and_flip(request: BuildRequest, train: Dataset) -> BuildRequest:
    """The request has the model's usual crops and flip. Those that were `auto` stay only if they are harmless."""
    recipe, asked, pretrained = request.recipe, request.asked, request.pretrained
    if asked is None or is_face_network(recipe.model.name):
        return request
    usual = Draft({"task": asked.task}).validated().augment
    shapes_crop = any(getattr(asked.augment, key) != getattr(usual, key) for key in _CROP_SETTINGS)
    evaluation = {key: value for key, value in uncropped(asked.data).items() if value != getattr(recipe.data, key)}
    crop = {} if shapes_crop or recipe.augment.crop == "center" else autos(asked.augment, crop="whole")
    # A model of these very classes has learned them in its own frame, so that one changes only for a reason.
    has_own_frame = pretrained is not None and pretrained.names_classes(tuple(train.classes))
    safe_keys: dict[str, dict[str, dict[str, Any]]] = {
        "crop": {"augment": crop, "data": {} if has_own_frame else evaluation},
        "own frame": {"data": evaluation if has_own_frame else {}},
        "flip": {"augment": autos(asked.augment, flip=0.0) if recipe.augment.flip else {}},
    }
    if not (questions := [question for question, sections in safe_keys.items() if any(sections.values())]):
        return request
    verdicts = dict.fromkeys(questions, Verdict())
    if request.process_group is not None and (pretrained is None or request.loads_weights):
        # Where only evaluation's crop is open, a random one stands in, as it also finds what lies near the border.
        tried = usual.model_copy(update={"flip": 0.0, "crop": recipe.augment.crop if crop else "resized"})
        whole, cropped = Preprocessing.from_recipe(recipe.changed(data=evaluation).data), request.preprocessing
        views = _Views(whole, cropped, Augmentation(tried, cropped, scaled_decode=False), questions, recipe.seed)
        verdicts = request.process_group.from_main(lambda: _measure(request, train, views))
        if said := " ".join(filter(None, map(_sentence, questions, verdicts.values()))):
            log.info(said)
    elif request.process_group is not None:
        log.info("Crops and flips are off here. A run turns on those that its weights and images show to be harmless.")
    for question, verdict in verdicts.items():
        if verdict.is_harmful if question == "own frame" else not verdict.is_harmless:
            recipe = recipe.changed(**safe_keys[question])
    return replace(request, recipe=recipe, preprocessing=Preprocessing.from_recipe(recipe.data))


def _sentence(question: str, verdict: Verdict) -> str:
    if question == "own frame":
        return f"The starting model's crop is dropped: it confuses {verdict.classes}." if verdict.is_harmful else ""
    change, done = ("a flip", "flipped") if question == "flip" else ("a crop", "cropped")
    if verdict.is_harmless:
        return f"Images are {done}: the training images show no harm in it."
    if verdict.is_harmful:
        return f"Images are not {done}: {change} confuses {verdict.classes}."
    return f"Images are not {done}: nothing shows that it is harmless for {verdict.classes}."


def _measure(request: BuildRequest, train: Dataset, views: _Views) -> dict[str, Verdict]:
    recipe, seed, questions = request.recipe, request.recipe.seed, views.questions
    has_learned = request.pretrained is not None or is_in_memory(recipe.model.name)
    if recipe.task == "recognize":  # one identity is as good as another, so a few speak for all
        enough = train.subset(np.flatnonzero(train.class_counts()[train.labels] >= _IMAGES_OF_AN_IDENTITY))
        sample = Sample.of(enough, seed, most_classes=_IDENTITIES) if len(enough) else None
    elif len(train.classes) <= MOST_CLASSES:
        sample = Sample.of(train, seed, SAMPLES if has_learned else _DESCRIBED_SAMPLES)
    else:
        return dict.fromkeys(questions, Verdict(classes=f"each of {len(train.classes):,} classes"))
    if sample is not None and len(sample.classes) > 1:
        network = _starting_features(request, len(train.classes)) if has_learned else HandcraftedFeatures()
        sample, features = sample.outputs(network, views, request, "trying crops and flips")
        if len(features):
            before, *changed = sample.held_out_scores(features, seed)
            names, multi_label = [train.classes[label] for label in sample.classes], recipe.data.multi_label is True
            return {
                name: judge(before, after, sample.truth, names, _LEAST_AREA[name], multi_label=multi_label)
                for name, after in zip(questions, changed, strict=True)
            }
    return dict.fromkeys(questions, Verdict(classes="classes of so few images"))


def _starting_features(request: BuildRequest, classes: int) -> nn.Module:
    """A copy of the network of its own, which leaves the one to train untouched."""
    assert request.process_group is not None
    model, shape = request.recipe.model, request.preprocessing.shape
    classes = classes if request.recipe.task == "classify" else 0
    with request.initialising():
        network = build_network(model.name, model.args, classes, shape)
        output_width(network, model.name, shape, classes)
    if request.loads_weights:
        with quiet():  # the builder loads them too, and says what there is to say
            request.load_into(network, head_modules(network, classes), keep_head=False)
    to_channels_last(network)
    return (Embeddings(network, classes) if classes else network).eval().to(request.process_group.device)
