"""Recipes that runs stored before there was a `dino.version`."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

_ALWAYS_WRITTEN = {"views", "head", "gelu", "drop_path", "student_temperature", "center_momentum", "knn"}
_DECIDED_BY_A_RUN = ("dino.views.local_size", "evaluate.at_start", "data.channel_order")
_EARLIER_DEFAULTS = {
    "dino": {"teacher_temperature": 0.04, "temperature_warmup": 0, "teacher_momentum": 0.996},
    "optimizer": {"layer_decay": 1.0},
}


def in_todays_keys(tree: Any) -> Any:
    """A resolved recipe computes what it did. A request gets `auto` for what nobody set, so a resume can repeat it."""
    own = tree.get("dino") if isinstance(tree, Mapping) else None
    if not isinstance(own, Mapping) or "version" in own or not own.keys() >= _ALWAYS_WRITTEN:
        return tree
    if all(reduce(_inside, key.split("."), tree) != "auto" for key in _DECIDED_BY_A_RUN):
        return {**tree, "dino": {"version": 1, "freeze_backbone": 0, **own}}
    return dict(tree) | {
        name: {key: "auto" if (key, value) in defaults.items() else value for key, value in tree[name].items()}
        for name, defaults in _EARLIER_DEFAULTS.items()
        if isinstance(tree.get(name), Mapping)
    }


def _inside(section: Any, key: str) -> Any:
    return section.get(key, "auto") if isinstance(section, Mapping) else "auto"
