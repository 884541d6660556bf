"""`load`, `predict` and `embed`. For an ONNX file as it is, none of them imports PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from parfocal.core.errors import BadInputError
from parfocal.core.io.files import PathLike, user_path
from parfocal.core.messages import log
from parfocal.core.system.processes import is_main_process, launched_by_torchrun
from parfocal.prediction.images import Pictures, items_of
from parfocal.prediction.model import Model
from parfocal.prediction.onnx_session import is_export
from parfocal.prediction.results import EmbedResult, PredictResult

if TYPE_CHECKING:
    from parfocal.config.draft import Overrides

T = TypeVar("T")


def load(model: PathLike, overrides: Overrides = (), *, trust_code: bool = False) -> Model:
    """Keep a run, an export or a hub model in memory, as an object with `predict`, `embed` and `classes`."""
    if not overrides and is_export(user_path(model)):
        loaded = Model.of_export(user_path(model))
    else:
        from parfocal.api.models import model_from
        from parfocal.distributed.process_group import ProcessGroup
        from parfocal.inference.loaded_model import load_model
        from parfocal.inference.runner import execution_of
        from parfocal.layout.devices import find_device

        execution = execution_of(source := model_from(model, overrides, trust_code=trust_code))
        if execution.processes > 1:
            raise BadInputError("A loaded model lives in this process. For execution.processes, call parfocal.predict.")
        loaded = load_model(source, ProcessGroup(find_device(execution.device)))
    _ = loaded.fingerprint  # now, as the file may be replaced while the model is in use
    return loaded


def predict(
    model: PathLike,
    images: Pictures,
    overrides: Overrides = (),
    *,
    top: int = 1,
    gallery: PathLike | None = None,
    threshold: float | None = None,
    explain: PathLike | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> PredictResult:
    """Label image files, folders of them, images in memory or a `Dataset`, each with its `top` likeliest classes.

    An image in memory is encoded bytes, Pillow's, an HWC array or a CHW tensor: one, several, or a batch.
    A multi-label model gives each image all the classes whose score is above `threshold`, by default 0.5.
    With `gallery`, a folder of known identities or `embed`'s file of one, the label is the identity with the nearest
    image. It is None unless their cosine is above `threshold`, which by default is set for searching that gallery.
    The folder `explain` gets a heat map of each image, and `output` the predictions as `.csv`.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    work = partial(
        Model.predict,
        top=top,
        gallery=gallery,
        threshold=threshold,
        explain=explain,
        output=output,
        overwrite=overwrite,
    )
    result = _once(work, model, images, overrides, trust_code)
    if result.gallery is not None and is_main_process():
        log.info(result.gallery)
    return result


def embed(
    model: PathLike,
    images: Pictures,
    overrides: Overrides = (),
    *,
    output: PathLike | None = None,
    append: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> EmbedResult:
    """The features that go into the model's head. `output` gets the arrays `paths` and `embeddings`, as `.npz`.

    With `append` they are added to that file. `images` and `overwrite` are as for `predict`.
    """
    work = partial(Model.embed, output=output, append=append, overwrite=overwrite)
    return _once(work, model, images, overrides, trust_code)


def _once(work: Callable[..., T], model: PathLike, images: Pictures, overrides: Overrides, trust_code: bool) -> T:
    if not overrides and is_export(user_path(model)) and not launched_by_torchrun():
        return work(Model.of_export(user_path(model)), images)
    from parfocal.api.models import model_from
    from parfocal.distributed.launcher import run_job
    from parfocal.inference.loaded_model import ModelJob
    from parfocal.inference.runner import execution_of

    source = model_from(model, overrides, trust_code=trust_code)
    job = ModelJob(source, partial(work, images=items_of(images, source.metadata.preprocessing.channels)))
    return run_job(job, execution_of(source), lambda _: None)
