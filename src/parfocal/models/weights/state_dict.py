"""Filling a network from a file of weights, which may hold several networks and have another head."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.models.weights.checkpoints import AVERAGE, Checkpoint, Part
from parfocal.models.weights.files import read_checkpoint
from parfocal.models.weights.fitting import Fitter

_LEAST_SHARE = 1 / 3
"""Of the backbone's tensors, for a part to be tried. An average may lack the statistics of BatchNorm."""
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def load_weights(
    network: nn.Module,
    file: Path,
    heads: Collection[str],
    origin: object,
    *,
    keep_head: bool,
    prefix: str = "",
    trained_size: Sequence[int] | None = None,
    is_guessed: bool = False,
) -> bool:
    """Fill the whole backbone, or fail. Returns whether the head was filled too, which needs its shapes to fit.

    A network that nobody has named `is_guessed`, and must not take only some blocks of a deeper one.
    """
    checkpoint, fitter = read_checkpoint(file), Fitter(network, heads, trained_size)
    tensors = fitter.fitted(checkpoint.named(prefix, origin)) if prefix else _chosen(checkpoint, fitter, origin)
    if fitter.missing(tensors):
        raise BadInputError(_explain_missing(tensors, fitter, origin))
    if is_guessed and (deeper := fitter.deeper(tensors)):
        raise BadInputError(
            f"The weights {origin} are of a deeper network than the default one, which has no place for "
            f"{some_of(deeper, 3)}. Name their network in model.name."
        )
    keep_head = keep_head and not fitter.missing(tensors, fitter.head)
    taken = {name: t for name, t in tensors.items() if name in fitter.wanted and (keep_head or name not in fitter.head)}
    network.load_state_dict(taken, strict=False)
    if unused := fitter.unused(tensors):
        log.warning(f"The network has no place for these weights of {origin}: {some_of(unused, 3)}.")
    return keep_head


def _chosen(checkpoint: Checkpoint, fitter: Fitter, origin: object) -> dict[str, Tensor]:
    """Of the parts that fill the backbone, an average or a teacher comes first. Without any, the nearest miss."""
    parts = checkpoint.parts(len(fitter.backbone) * _LEAST_SHARE)
    tried = [replace(part, tensors=fitter.fitted(_completed(part, parts))) for part in parts]
    if not (fitting := [part for part in tried if not fitter.missing(part.tensors)]):
        nearest = [fitter.fitted(checkpoint.main()), *(part.tensors for part in tried)]
        return min(nearest, key=lambda tensors: (len(fitter.missing(tensors)), len(fitter.unused(tensors))))

    def rank(part: Part) -> tuple[bool, ...]:
        return bool(fitter.deeper(part.tensors)), *part.rank

    def leftovers(part: Part) -> tuple[int, int]:
        return len(fitter.missing(part.tensors, fitter.head)), len(fitter.unused(part.tensors))

    best, *rest = sorted(fitting, key=lambda part: (rank(part), leftovers(part)))
    others = [part for part in rest if not all(torch.equal(part.tensors[n], best.tensors[n]) for n in fitter.backbone)]
    if rivals := [part.prefix for part in others if rank(part) == rank(best) and best.start != checkpoint.container]:
        raise BadInputError(
            f"{origin} holds several networks that fit: {some_of(list(dict.fromkeys([best.prefix, *rivals])))}. "
            f"Name one, as in model.prefix={best.prefix}"
        )
    if best.role or best.prefix != checkpoint.container.rstrip("."):
        instead = f" For the other weights, set model.prefix={others[0].prefix}" if others and others[0].prefix else ""
        under = f", under {best.prefix!r}" if best.prefix else ""
        log.info(f"Taking {best.role or 'the network'} in {origin}{under}.{instead}")
    if not best.role and (average := next((part for part in parts if part.role == AVERAGE), None)):
        log.warning(f"The average in {origin}, under {average.prefix!r}, does not fit the network, and is left out.")
    return best.tensors


def _completed(part: Part, parts: Sequence[Part]) -> dict[str, Tensor]:
    """Some averages hold only what is trained, by name or in a list, and share the rest with the network."""
    shapes = [tensor.shape for tensor in part.tensors.values()]
    for whole in (one.tensors for one in parts if part.role == AVERAGE and not one.role):
        if part.tensors.keys() < whole.keys():
            return whole | part.tensors
        trained = [name for name in whole if not name.endswith(_STATISTICS)]
        if "0" in part.tensors and [whole[name].shape for name in trained] == shapes:
            return whole | dict(zip(trained, part.tensors.values(), strict=True))
    return part.tensors


def _explain_missing(tensors: Mapping[str, Tensor], fitter: Fitter, origin: object) -> str:
    missing, wanted = fitter.missing(tensors), fitter.wanted
    problem = f"The weights {origin} leave {len(missing)} of the backbone's {len(fitter.backbone)} tensors unfilled"
    shown = [
        f"{name} is {tuple(tensors[name].shape)} there and {tuple(wanted[name].shape)} here"
        if name in tensors
        else name
        for name in missing
    ]
    if missing == ["pos_embed"] and "pos_embed" in tensors:
        return (
            f"{problem}: {shown[0]}. They do not say what grid of patches that was. Set data.size to the "
            "[height, width] that they were trained at, or to a size of that shape."
        )
    return f"{problem}: {some_of(shown, 3)}. Check model.name and model.args, or set model.pretrained=false."
