"""All that a user's optimizer keeps, by parameter name, as tensors and an outline that fits in JSON."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from parfocal.core.errors import BadInputError

OWN = "state"
_SET_BY_THE_RECIPE = ("params", "param_names", "scales", "lr", "weight_decay")

ParameterState = dict[str, dict[Any, Any]]
"""A parameter's own `state`, the entries of its `group`, and what is `shared` by all. The last two are repeated
with each parameter, so that a checkpoint does not depend on which parameters were on one process."""


def state_by_parameter(optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> dict[str, ParameterState]:
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    groups = _groups_by_weight(optimizer)

    def is_state(key: str, value: Any) -> bool:
        is_made_anew = (callable(value) or isinstance(value, torch.dtype)) and value is optimizer.defaults.get(key)
        return key not in _SET_BY_THE_RECIPE and not is_made_anew

    return {
        name: {
            OWN: optimizer.state.get(weight, {}),
            "group": {key: value for key, value in groups[weight].items() if is_state(key, value)},
            "shared": shared,
        }
        for name, weight in weights.items()
    }


def tensors_by_key(state: ParameterState) -> dict[str, Tensor]:
    """Keys are paths, such as `state.exp_avg` or `state.factors.0`."""
    return {
        ".".join(re.findall(r"[^][/']+", pytree.keystr(path))): leaf.detach()
        for path, leaf in pytree.tree_flatten_with_path(state)[0]
        if isinstance(leaf, Tensor)
    }


def outline_of(state: ParameterState, weight: Tensor) -> dict[str, Any]:
    """The state with its tensors described. One that is shaped as its weight has no shape here: it may be a shard."""
    own = set(map(id, pytree.tree_flatten(state[OWN])[0]))

    def described(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            shape = None if id(leaf) in own and leaf.shape == weight.shape else list(leaf.shape)
            stays_on_host = leaf.is_cpu and (not weight.is_cpu or leaf.ndim == 0)
            return {"dtype": str(leaf.dtype).removeprefix("torch."), "shape": shape, "on_host": stays_on_host}
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        raise BadInputError(
            f"optimizer.name: the optimizer keeps a {type(leaf).__name__}, which a checkpoint cannot hold. "
            "Keep tensors, numbers and text, alone or in lists, tuples and dicts."
        )

    leaves, structure = pytree.tree_flatten(state)
    return {"leaves": list(map(described, leaves)), "structure": pytree.treespec_dumps(structure)}


def restore_blank(optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor], outlines: Mapping[str, Any]) -> None:
    """Give the optimizer the outlined state, with tensors that are still to be filled.

    `load_state_dict` would cast every tensor to the type of its weight.
    """
    groups = _groups_by_weight(optimizer)
    for name, weight in weights.items():
        leaves = [_blank(weight, **leaf) if isinstance(leaf, dict) else leaf for leaf in outlines[name]["leaves"]]
        state = pytree.tree_unflatten(leaves, pytree.treespec_loads(outlines[name]["structure"]))
        optimizer.state.update(state["shared"])
        groups[weight].update(state["group"])
        if state[OWN]:
            optimizer.state[weight] = state[OWN]


def _blank(weight: Tensor, dtype: str, shape: list[int] | None, on_host: bool) -> Tensor:
    device = "cpu" if on_host else weight.device
    return torch.zeros(weight.shape if shape is None else shape, dtype=getattr(torch, dtype), device=device)


def _groups_by_weight(optimizer: torch.optim.Optimizer) -> dict[Tensor, dict[str, Any]]:
    return {weight: group for group in optimizer.param_groups for weight in group["params"]}
