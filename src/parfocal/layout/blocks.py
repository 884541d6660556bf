"""A network's blocks: the units that are recomputed, sharded, compiled and dealt to pipeline stages."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from torch import nn

from parfocal.core.errors import BadInputError, some_of, suggestion
from parfocal.core.patterns import is_inside, outermost, select
from parfocal.models.analysis.profile import NetworkProfile

_Container = nn.Sequential | nn.ModuleList | nn.ModuleDict


def find_blocks(network: nn.Module, profile: NetworkProfile) -> list[str]:
    """The repeated parts of a network, in the order in which they run: `blocks.0`, `layer2.1`, `stages.1.blocks.2`."""
    found = set(_blocks_in(network, ""))
    blocks = [name for name in profile.calls if name in found]
    return blocks or [name for name in profile.calls if name and "." not in name and _has_weights(network, name)]


def choose_recomputed(
    setting: bool | int | Sequence[str], network: nn.Module, profile: NetworkProfile, cuts: Sequence[str]
) -> list[str]:
    """A module that holds a cut cannot be recomputed whole, so its parts are."""
    if isinstance(setting, int):
        patterns = find_blocks(network, profile)[:: int(setting)] if setting else []
    else:
        patterns = list(setting)
    covered = select(patterns, [name for name in profile.calls if name], "execution.recompute")
    whole = outermost(name for name in covered if not holds_cut(name, cuts))
    # An in-place activation would overwrite the input that its recomputation starts from.
    return [
        name for name in profile.calls if name in whole and not getattr(network.get_submodule(name), "inplace", False)
    ]


def holds_cut(module: str, cuts: Sequence[str]) -> bool:
    return any(cut != module and is_inside(cut, module) for cut in cuts)


def choose_cuts(setting: int | Sequence[str], network: nn.Module, profile: NetworkProfile) -> tuple[str, ...]:
    order = [name for name in profile.calls if name]
    blocks = find_blocks(network, profile)
    if isinstance(setting, int):
        return _balanced_cuts(setting, blocks, order, profile)
    first_leaf = next((name for name in order if not holds_cut(name, order)), "")
    usual = [name for name in order if (name in blocks or "." not in name) and not is_inside(first_leaf, name)]
    valid = f"In order, a stage can start at: {some_of(usual, 60)}; or at a module inside one of them."
    for place, cut in enumerate(setting):
        if cut not in order:
            raise BadInputError(
                f"execution.pipeline: the network calls no module {cut!r}.{suggestion(cut, order)} {valid}"
            )
        if profile.calls[cut] > 1:
            raise BadInputError(f"execution.pipeline: {cut!r} is called more than once, so it starts nothing. {valid}")
        start = order.index(setting[place - 1]) if place else 0
        if all(holds_cut(name, [cut]) for name in order[start : order.index(cut)]):
            before = repr(setting[place - 1]) if place else "the start of the network"
            raise BadInputError(f"execution.pipeline: {cut!r} does not come after {before}. {valid}")
    return tuple(setting)


def _balanced_cuts(stages: int, blocks: list[str], order: list[str], profile: NetworkProfile) -> tuple[str, ...]:
    """The cuts before blocks that make the costliest stage cheapest, by multiply-adds."""
    cost_before = dict(zip(order, accumulate((profile.macs[name] for name in order), initial=0), strict=False))
    starts = [block for block in blocks if cost_before[block] > 0 and profile.calls[block] == 1]
    if stages > len(starts) + 1:
        raise BadInputError(
            f"execution.pipeline: the network's blocks make at most {len(starts) + 1} stages, not {stages}. "
            "Ask for fewer, or name the modules that start them."
        )
    marks = [0, *(cost_before[start] for start in starts), profile.macs.total()]
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}  # mark reached: (costliest stage, marks on the way)
    for _ in range(stages):
        best = {
            end: min((max(cost, marks[end] - marks[at]), (*path, end)) for at, (cost, path) in best.items() if at < end)
            for end in range(min(best) + 1, len(marks))
        }
    return tuple(starts[mark - 1] for mark in best[len(marks) - 1][1][:-1])


def _blocks_in(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(module, _Container) and _is_composite(child) and not _holds_blocks(child):
            yield prefix + name
        else:
            yield from _blocks_in(child, f"{prefix}{name}.")


def _holds_blocks(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return True
    if isinstance(module, nn.Sequential) and all(map(_is_composite, module)):
        return True
    return any(
        name in ("blocks", "layers") and isinstance(child, _Container) for name, child in module.named_children()
    )


def _is_composite(module: nn.Module) -> bool:
    return sum(next(part.parameters(recurse=False), None) is not None for part in module.modules()) > 1


def _has_weights(network: nn.Module, name: str) -> bool:
    return next(network.get_submodule(name).parameters(), None) is not None
