"""Building a recognition task."""

from dataclasses import replace

import numpy as np

from parfocal.config.sections.fields import autos
from parfocal.core.errors import BadInputError, suggestion
from parfocal.core.messages import log
from parfocal.data.caches.disk import with_caches
from parfocal.data.dataset import Dataset
from parfocal.data.splits.sets import Splits
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.models.adapters import initialise
from parfocal.models.architectures.face_networks import is_face_network
from parfocal.models.building import build_network, output_width
from parfocal.models.freeze import freeze
from parfocal.models.heads import append_module, head_modules
from parfocal.models.layers.embedding import embedding_layer
from parfocal.models.metadata import Recognition
from parfocal.tasks.common.separability import TOO_FEW, Separability
from parfocal.tasks.recognize.config import RecognizeRecipe
from parfocal.tasks.recognize.data.orientations import in_orientations
from parfocal.tasks.recognize.data.pairs import PairedImages
from parfocal.tasks.recognize.metrics import note_sorted_pairs, verification_metrics
from parfocal.tasks.recognize.model import EMBEDDING_LAYER, RecognizerMetadata
from parfocal.tasks.recognize.task import MarginSoftmax
from parfocal.training.setup.crop_and_flip import with_crop_and_flip
from parfocal.training.setup.linear_probe import Sample
from parfocal.training.setup.request import BuildRequest, BuiltTask, clock_of, usual_optimizer

_USUAL_EMBEDDING = 512
_IDENTITIES, _IMAGES_OF_AN_IDENTITY = 24, 5


class _FewIdentities(Separability):
    """One identity is as good as another, so a few speak for all."""

    def sample(self, train: Dataset, seed: int, size: int) -> Sample | str:
        enough = train.subset(np.flatnonzero(train.class_counts()[train.labels] >= _IMAGES_OF_AN_IDENTITY))
        sample = Sample.of(enough, seed, most_classes=_IDENTITIES) if len(enough) else None
        return sample if sample is not None and len(sample.classes) > 1 else TOO_FEW


def build_recognition(request: BuildRequest[RecognizeRecipe]) -> BuiltTask:
    splits = request.open_splits()
    _check_validation(request.recipe, splits)
    request = with_crop_and_flip(request, splits.train, _FewIdentities(head_width=0))
    recipe, preprocessing = request.recipe, request.preprocessing
    splits = with_caches(splits, recipe, preprocessing)
    splits = replace(splits, train=in_orientations(splits.train, recipe.recognize.orientations, preprocessing.channels))
    model, settings, is_own = recipe.model, recipe.recognize, is_face_network(recipe.model.name)
    has_layer = not is_own if settings.embedding_layer == "auto" else settings.embedding_layer
    stored = request.pretrained and request.pretrained.metadata and request.pretrained.metadata.recognition
    asked = None if settings.embedding_size == "auto" else settings.embedding_size
    args = model.args | ({"num_features": asked} if is_own and asked and not has_layer else {})
    with request.initialising():
        network = build_network(model.name, args, 0, preprocessing.shape)
        size = width = output_width(network, model.name, preprocessing.shape)
        if not has_layer and asked not in (None, width):
            raise BadInputError(f"recognize.embedding_size is {asked}, and {model.name} gives {width}. Leave it out.")
        optimizer = usual_optimizer(recipe, network)
        if has_layer:
            size = asked or (stored and stored.embedding_size) or _USUAL_EMBEDDING
            append_module(network, EMBEDDING_LAYER, embedding_layer(width, size))
        initialise(network, model.init)
    if settings.fit_embedding is True and not has_layer:
        raise BadInputError(f"recognize.fit_embedding needs an embedding layer, and {model.name} gets none.")
    kept = stored is not None
    if request.loads_weights:
        kept = request.load_into(
            network, [EMBEDDING_LAYER, *head_modules(network, 0)], keep_head=model.new_head is not True
        )
        log.info(f"Starting from {request.origin}{', with a new embedding layer' if has_layer and not kept else ''}.")
    freeze(network, model.freeze)
    verification = settings.verification.model_dump() | autos(settings.verification, flip_test=recipe.augment.flip != 0)
    recipe = recipe.changed(
        optimizer=optimizer,
        evaluate=autos(recipe.evaluate, at_start=bool(splits.val)),
        recognize={"embedding_size": size, "embedding_layer": has_layer, "verification": verification}
        | autos(settings, fit_embedding=has_layer and request.pretrained is not None and not kept),
    )
    metadata = RecognizerMetadata(
        preprocessing=preprocessing,
        network=model.name,
        network_args=args,
        recognition=Recognition(
            embedding_size=size,
            embedding_layer=has_layer,
            flip_test=verification["flip_test"],
            identity_depth=None if settings.identity_depth == "auto" else settings.identity_depth,
        ),
    )
    transform = Augmentation.of(recipe, preprocessing)
    task = MarginSoftmax(recipe, network, preprocessing, splits.train)
    clock = clock_of(recipe.train, len(splits.train))
    return BuiltTask(recipe, splits, metadata, transform, task, clock)


def _check_validation(recipe: RecognizeRecipe, splits: Splits) -> None:
    for place, images in enumerate(splits.val.values()):
        assert isinstance(images, PairedImages)
        note_sorted_pairs(images)
        known = verification_metrics(images, recipe.recognize.verification.far)
        if not place and (metric := recipe.evaluate.metric) not in known:
            raise BadInputError(
                f"evaluate.metric should be one of these: {', '.join(known)}.{suggestion(metric, known)}"
            )
