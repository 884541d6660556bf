"""Images are cropped and flipped only where the training images show that it does no harm."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from PIL import Image
from torch import Tensor, nn

from parfocal.config.draft import Draft
from parfocal.config.sections.augment import Augment
from parfocal.config.sections.fields import autos
from parfocal.core.in_memory import is_in_memory
from parfocal.core.messages import log, quiet
from parfocal.core.seeding import borrowed_globals, derive_seed
from parfocal.data.batches import Transform
from parfocal.data.dataset import Dataset
from parfocal.data.decode.pixels import Decoded, Pixels, decode_pixels
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.crops import CenterCrop
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.kernels.inference import speed_up
from parfocal.models.architectures.face_networks import is_face_network
from parfocal.models.building import build_network, output_width
from parfocal.models.heads import Embeddings, head_modules
from parfocal.training.setup.handcrafted_features import LONGEST_SIDE, HandcraftedFeatures
from parfocal.training.setup.linear_probe import SAMPLES, Sample
from parfocal.training.setup.request import BuildRequest, R

_DESCRIBED_SAMPLES = 1500
_MILD: dict[str, dict[str, Any]] = {
    "turn": {"affine": {"degrees": 10, "fill": 128}},
    "light": {"color_jitter": {"brightness": 0.2, "contrast": 0.2}},
}
"""What differs between two takes of one thing. A network that Parfocal chose or teaches gets each, if harmless."""
_WORDS = {
    "flip": ("a flip", "flipped"),
    "crop": ("a crop", "cropped"),
    "shift": ("a shift", "shifted or shrunk"),
    "turn": ("a slight turn", "turned"),
    "light": ("other lighting", "made lighter or darker"),
}


@dataclass(frozen=True)
class Verdict:
    """With neither flag, the images do not tell."""

    is_harmless: bool = False
    is_harmful: bool = False
    subject: str = ""
    """The classes or targets that stand in the way."""


class HarmTest(Protocol):
    """A task's way to tell whether a change of the images spoils its labels."""

    @property
    def head_width(self) -> int:
        """Of the network that the task builds; 0 for none."""

    def sample(self, train: Dataset, seed: int, size: int) -> Sample | str:
        """About `size` images to try it on, or else what there is no telling for."""

    def verdicts(self, sample: Sample, features: Tensor, questions: Sequence[str], seed: int) -> list[Verdict]:
        """`features` is (views, images, width): of the whole images, then for each question, such as `flip`."""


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
        picture = Decoded(decode_pixels(image, self.whole.channels, max(1, shrink), tones=self.whole.tones))
        (whole,) = self.whole(picture)
        changes: dict[str, Transform] = {
            "flip": lambda _: (whole[:, ::-1],),
            "crop": self.crop,
            "own frame": self.evaluation,
        }
        for name in _MILD.keys() & self.questions:
            augment = Augment.model_validate({"crop": "center", "flip": 0} | _MILD[name])
            changes[name] = Augmentation(augment, self.whole, scaled_decode=False)
        with borrowed_globals(derive_seed(self.seed, "framing", zlib.crc32(whole.tobytes()))):
            return [whole, *(changes[name](picture)[0] for name in self.questions)]


def with_crop_and_flip(
    request: BuildRequest[R], train: Dataset, test: HarmTest, safe_crop: str = "whole"
) -> BuildRequest[R]:
    """The request has the model's usual crops and flip. Those that were `auto` stay only if they are harmless."""
    recipe, asked, pretrained = request.recipe, request.asked, request.pretrained
    if asked is None or is_face_network(recipe.model.name):
        return request
    usual = Draft({"task": asked.task}).validated().augment
    is_settled = asked.augment.shapes_crop(usual) or recipe.augment.crop == "center"
    evaluation = {
        key: value
        for key, value in asked.data.uncropped(recipe.data.resize).items()
        if value != getattr(recipe.data, key)
    }
    crop = {} if is_settled else autos(asked.augment, crop=safe_crop)
    # A model of these very classes has learned them in its own frame, so that one changes only for a reason.
    has_own_frame = pretrained is not None and pretrained.names_classes(tuple(train.classes))
    safe_keys: dict[str, dict[str, dict[str, Any]]] = {
        "crop": {"augment": crop, "data": {} if has_own_frame else evaluation},
        "own frame": {"data": evaluation if has_own_frame else {}},
        "flip": {"augment": autos(asked.augment, flip=0.0) if recipe.augment.flip else {}},
    }
    for question, keys in _MILD.items() if (request.search or asked.data.unlabelled) and asked.augment == usual else ():
        safe_keys[question] = {"augment": usual.model_dump(include=set(keys))}
        recipe = recipe.changed(augment=keys)
    if not (questions := [question for question, sections in safe_keys.items() if any(sections.values())]):
        return request
    verdicts = dict.fromkeys(questions, Verdict())
    if request.process_group is not None and (pretrained is None or request.loads_weights):
        # Where only evaluation's crop is open, a random one stands in, as it also finds what lies near the border.
        tried = usual.model_copy(update={"flip": 0.0, "crop": recipe.augment.crop if crop else "resized"})
        whole, cropped = Preprocessing.from_recipe(recipe.changed(data=evaluation).data), request.preprocessing
        if not _has_learned(request):
            whole, cropped = map(_as_described, (whole, cropped))
        views = _Views(whole, cropped, Augmentation(tried, cropped, scaled_decode=False), questions, recipe.seed)
        verdicts = request.process_group.from_main(lambda: _measure(request, train, views, test))
        if said := _sentences(tried.crop, verdicts):
            log.info(said)
    elif request.process_group is not None:
        log.info("Crops and flips are off here. A run turns on those that its weights and images show to be harmless.")
    for question, verdict in verdicts.items():
        if verdict.is_harmful if question == "own frame" else not verdict.is_harmless:
            recipe = recipe.changed(**safe_keys[question])
    return replace(request, recipe=recipe, preprocessing=Preprocessing.from_recipe(recipe.data))


def _sentences(crop: str, verdicts: Mapping[str, Verdict]) -> str:
    harmless, others = [], []
    for question, verdict in verdicts.items():
        if question == "own frame":
            others += [f"The starting model's crop is dropped: it confuses {verdict.subject}."] * verdict.is_harmful
            continue
        change, done = _WORDS["shift" if (question, crop) == ("crop", "whole") else question]
        if verdict.is_harmless:
            harmless.append(done)
        elif verdict.is_harmful:
            others.append(f"Images are not {done}: {change} confuses {verdict.subject}.")
        else:
            others.append(f"Images are not {done}: nothing shows that it is harmless for {verdict.subject}.")
    changes = " and ".join(filter(None, [", ".join(harmless[:-1]), *harmless[-1:]]))
    allowed = f"For variety, training images are at random {changes}, as a trial shows no harm in it."
    return " ".join([allowed] * bool(harmless) + others)


def _has_learned(request: BuildRequest[Any]) -> bool:
    return request.pretrained is not None or is_in_memory(request.recipe.model.name)


def _as_described(steps: Preprocessing) -> Preprocessing:
    """No larger than the handcrafted features look at."""
    height, width = (max(1, side * min(LONGEST_SIDE, max(steps.size)) // max(steps.size)) for side in steps.size)
    return steps.for_training(Augment(size=(height, width)))


def _measure(request: BuildRequest[Any], train: Dataset, views: _Views, test: HarmTest) -> dict[str, Verdict]:
    seed, questions, has_learned = request.recipe.seed, views.questions, _has_learned(request)
    if isinstance(sample := test.sample(train, seed, SAMPLES if has_learned else _DESCRIBED_SAMPLES), str):
        return dict.fromkeys(questions, Verdict(subject=sample))
    network = starting_features(request, test.head_width) if has_learned else HandcraftedFeatures()
    sample, features = sample.outputs(network, views, request, "trying crops and flips")
    if not len(features):
        return dict.fromkeys(questions, Verdict(subject="images that cannot be read"))
    return dict(zip(questions, test.verdicts(sample, features, questions, seed), strict=True))


def starting_features(request: BuildRequest[Any], classes: int) -> nn.Module:
    """A copy of the network of its own, which leaves the one to train untouched."""
    assert request.process_group is not None
    model, shape = request.recipe.model, request.preprocessing.shape
    with request.initialising():
        network = build_network(model.name, model.args, classes, shape)
        output_width(network, model.name, shape, classes)
    if request.loads_weights:
        with quiet():  # the builder loads them too, and says what there is to say
            request.load_into(network, head_modules(network, classes), keep_head=False)
    features, device = Embeddings(network, classes) if classes else network, request.process_group.device
    speed_up(features.eval().to(device), shape, request.recipe.execution, device, is_constant=True)
    return features
