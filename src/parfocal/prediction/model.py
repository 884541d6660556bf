"""A model that stays in memory: what `parfocal.load` gives, and what `predict` and `embed` are built on."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, similar_path, some_of
from parfocal.core.io.csv_table import Rows, write_table
from parfocal.core.io.files import PathLike, user_path
from parfocal.core.io.outputs import Output
from parfocal.core.io.provenance import weights_behind
from parfocal.core.messages import log
from parfocal.data.dataset import Column, Indices, Values
from parfocal.data.texts import Texts
from parfocal.models.metadata import ModelMetadata
from parfocal.models.out_of_distribution import unit_rows
from parfocal.prediction.gallery import ROWS_AT_ONCE, Gallery, gallery_table, identity_of, turn_of_embeddings
from parfocal.prediction.gallery_file import Entries, GalleryFile, write_embeddings
from parfocal.prediction.heat_map_files import HeatMapFiles
from parfocal.prediction.heat_maps import Explainer
from parfocal.prediction.images import Images, InMemory, Pictures, images_of, items_of, places_in
from parfocal.prediction.onnx_session import OnnxSession
from parfocal.prediction.predictions import Answer, Predictor
from parfocal.prediction.results import EmbedResult, PredictResult
from parfocal.prediction.stream import Stream, fitting_batch

_QUERIES_AT_ONCE = 16_384
"""Their embeddings are held for one pass over a gallery."""


@dataclass(frozen=True, eq=False)
class Model:
    """Threads may share it. It takes paths, folders, encoded bytes, Pillow images, arrays and tensors, one or many."""

    name: str
    file: Path
    metadata: ModelMetadata = field(repr=False)
    stream: Stream = field(repr=False)
    data: Data = field(default_factory=Data, repr=False)
    """How to read a table of images."""
    identity_depth: int | None = field(default=None, repr=False)
    flip_test: bool = field(default=False, repr=False)
    _last_gallery: dict[object, Gallery] = field(default_factory=dict, repr=False)

    @classmethod
    def of_export(cls, path: Path) -> Self:
        session = OnnxSession(path)
        steps, recognition = session.metadata.preprocessing, session.metadata.recognition
        stream = Stream(lambda pixels: session.run(steps.normalized(pixels)), steps, fitting_batch(steps))
        depth, flip_test = (recognition.identity_depth, recognition.flip_test) if recognition else (None, False)
        return cls(str(path), path, session.metadata, stream, identity_depth=depth, flip_test=flip_test)

    @property
    def classes(self) -> list[str]:
        """Empty for a model that has none."""
        return list(self.metadata.classes)

    @cached_property
    def fingerprint(self) -> str:
        """The same for a run and its exports."""
        steps = hashlib.sha256(self.metadata.preprocessing.model_dump_json().encode()).hexdigest()[:8]
        return f"{weights_behind(self.file)}-{steps}"

    def predict(
        self,
        images: Pictures,
        *,
        top: int = 1,
        gallery: PathLike | None = None,
        threshold: float | None = None,
        explain: PathLike | None = None,
        output: PathLike | None = None,
        overwrite: bool = False,
    ) -> PredictResult:
        """As `parfocal.predict`."""
        if top < 1:
            raise BadInputError(f"--top should be at least 1, not {top}.")
        items, unreadable = items_of(images, self.metadata.preprocessing.channels), dict[str, str]()
        target = _target(output, ".csv", "the predictions", items, overwrite)
        found, search = images_of(items, self.data), None
        predictor = None if gallery is not None else self.predictor(top, threshold)
        maps = None if explain is None else HeatMapFiles(self.explainer(predictor), found, explain, overwrite)
        table: Callable[[Sequence[Any]], Rows]
        if predictor is not None:
            answers, table = self._answers(found, predictor, unreadable), predictor.table
        else:
            if not -1 <= (threshold or 0) <= 1:
                raise BadInputError(f"With --gallery, --threshold is a cosine from -1 to 1, not {threshold}.")
            known, recognition = self._gallery(user_path(gallery or ""), unreadable), self.metadata.recognition
            search = known.search(threshold, recognition.threshold if recognition else None)
            answers = self._matches(found, known, top, search.threshold, unreadable)
            table = partial(gallery_table, top=top)
        own = [(index, replace(one, heat_map=maps.write(index)) if maps else one) for index, one in answers]
        everyones = sorted(
            (entry for theirs in self.stream.processes.gather(own) for entry in theirs), key=itemgetter(0)
        )
        predictions: list[Any] = [one for _, one in everyones]
        skipped = self.stream.skipped(unreadable, len(predictions))
        if target is not None and not self.stream.processes.rank:
            flags = ["unknown", *(str(one.unknown).lower() for one in predictions)]
            with target.staged() as trial:
                write_table(trial, ([*row, flag] for row, flag in zip(table(predictions), flags, strict=True)))
        return PredictResult(predictions, skipped, target.path if target else None, search)

    def embed(
        self, images: Pictures, *, output: PathLike | None = None, append: bool = False, overwrite: bool = False
    ) -> EmbedResult:
        """As `parfocal.embed`."""
        items, unreadable = items_of(images, self.metadata.preprocessing.channels), dict[str, str]()
        target, earlier = _target(output, ".npz", "the embeddings", items, overwrite), None
        if append and (target is None or not places_in(items)):
            raise BadInputError("Appending needs an output file, and images with paths: those tell them apart in it.")
        if append and target and target.path.exists():
            earlier = GalleryFile.open(target.path, self.fingerprint, self.name)
        found = images_of(items, self.data)
        indices, embeddings = self.stream.embeddings(found, self._place, "reading", unreadable)
        skipped, paths, stored = (
            self.stream.skipped(unreadable, len(indices)),
            list(map(found.name, indices.tolist())),
            0,
        )
        if target is not None and not self.stream.processes.rank:
            entries = Entries.of(paths, places_in(items), self.identity_depth, earlier)
            with target.staged() as trial:
                stored = write_embeddings(trial, entries, embeddings, self.fingerprint, earlier)
            if earlier:
                log.info(f"Added as {some_of(list(dict.fromkeys(entries.identities)))}.")
        return EmbedResult(
            target.path if target else None, len(paths), embeddings.shape[1], skipped, paths, embeddings, stored
        )

    def predictor(self, top: int = 1, threshold: float | None = None) -> Predictor:
        if (predictor := self.metadata.predictor(top, threshold)) is None:
            raise BadInputError(
                f"{self.name} has no classes to predict. Give it known images with --gallery, or use `parfocal embed`."
            )
        return predictor

    def explainer(self, predictor: Predictor | None) -> Explainer:
        """Of that predictor's answers, or of the embeddings."""
        if predictor is None:
            return Explainer(self.stream, self._place, turn_of_embeddings)
        return Explainer(self.stream, 0, predictor.loss_of_evidence)

    @property
    def _place(self) -> int:
        return self.metadata.outputs.index("embeddings")

    def _answers(
        self, images: Images, predictor: Predictor, unreadable: dict[str, str]
    ) -> Iterator[tuple[int, Answer]]:
        familiar = self.metadata.familiar
        for batch in self.stream.outputs(images, "reading", unreadable):
            indices = batch.indices.tolist()
            answers = predictor.predictions(batch.values[0], list(map(images.name, indices)))
            flags = familiar.are_unknown(batch.values[self._place]) if familiar else [False] * len(indices)
            for index, one, flag in zip(indices, answers, flags, strict=True):
                yield index, replace(one, unknown=True) if flag else one

    def _matches(
        self, images: Images, gallery: Gallery, top: int, threshold: float, unreadable: dict[str, str]
    ) -> Iterator[tuple[int, Answer]]:
        batches = self._unit_embeddings(images, "reading", gallery.is_mirrored, unreadable)
        while some := list(islice(batches, max(1, _QUERIES_AT_ONCE // self.stream.batch_size))):
            indices, queries = map(np.concatenate, zip(*some, strict=True))
            found = gallery.predictions(queries, list(map(images.name, indices.tolist())), top, threshold)
            yield from zip(indices.tolist(), found, strict=True)

    def _unit_embeddings(
        self, images: Images, title: str, is_mirrored: bool, unreadable: dict[str, str]
    ) -> Iterator[tuple[Indices, Values]]:
        for batch in self.stream.outputs(images, title, unreadable):
            embeddings = unit_rows(batch.values[self._place])
            if is_mirrored:
                embeddings = unit_rows(
                    embeddings + unit_rows(self.stream.network(batch.pixels[:, :, ::-1])[self._place])
                )
            yield batch.indices, embeddings

    def _gallery(self, path: Path, unreadable: dict[str, str]) -> Gallery:
        if path.suffix.lower() == ".npz" and path.is_file():
            key = path.resolve(), path.stat().st_mtime_ns, path.stat().st_size
            if (gallery := self._last_gallery.get(key)) is None:
                gallery = GalleryFile.open(path, self.fingerprint, self.name).gallery()
                self._last_gallery.clear()
                self._last_gallery[key] = gallery
            return gallery
        if not path.is_dir():
            raise BadInputError(f"--gallery: {path} is no folder, and no .npz file of `embed`.{similar_path(path)}")
        return self._folder_gallery(path, unreadable)

    def _folder_gallery(self, folder: Path, unreadable: dict[str, str]) -> Gallery:
        from parfocal.data.readers.folders import image_files

        if not (names := list(image_files(folder))):
            raise BadInputError(
                f"--gallery: {folder} holds no images. Give it a folder, or an image, for each identity."
            )
        images = InMemory([str(folder / name) for name in names])
        own = list(self._unit_embeddings(images, "reading the gallery", self.flip_test, unreadable))
        if not (parts := [part for theirs in self.stream.processes.gather(own) for part in theirs]):
            self.stream.skipped(unreadable, 0)
        rows, embeddings = map(np.concatenate, zip(*parts, strict=True))
        rows, embeddings = np.sort(rows).tolist(), embeddings[rows.argsort()]
        chunks = [(start, embeddings[start : start + ROWS_AT_ONCE]) for start in range(0, len(rows), ROWS_AT_ONCE)]
        identities = Column.of(identity_of(names[row], self.identity_depth) for row in rows)
        return Gallery(str(folder), Texts.of(map(images.name, rows)), identities, lambda: chunks, self.flip_test)


def _target(output: PathLike | None, suffix: str, what: str, items: Any, overwrite: bool) -> Output | None:
    if output is None:
        return None
    if (path := user_path(output)).suffix.lower() != suffix or path.is_dir():
        raise BadInputError(f"Cannot write {what} to {path}: name a file that ends in {suffix}.")
    (target := Output(path, what, overwrite, places_in(items)[:1])).check()  # a table is named alone
    return target
