"""`metrics.jsonl`, and TensorBoard's view of it."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from parfocal.core.contracts import Scores
from parfocal.core.io.files import write_text, writing
from parfocal.core.messages import log
from parfocal.training.runs.folder import RunFolder
from parfocal.training.trackers.services import Trackers

Entry = dict[str, Any]


class MetricsLog:
    """Opened at a step, it forgets what was logged after it, so that a resume leaves no repeats."""

    def __init__(self, folder: RunFolder, step: int | None, *, tensorboard: bool, trackers: Trackers) -> None:
        self._path, self._trackers = folder.metrics, trackers
        kept = [] if step is None else [entry for entry in read_entries(self._path) if entry["step"] <= step]
        write_text(self._path, "".join(map(_line, kept)))
        self._written = {_identity(entry) for entry in kept if entry["step"] == step}
        self._events = None
        if tensorboard:
            from parfocal.training.trackers.events import EventWriter

            self._events = EventWriter(folder.tensorboard, ((entry["step"], _scalars(entry)) for entry in kept))

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._write({"kind": "train", "step": step, **metrics})

    def evaluation(self, step: int, data: str, weights: str, scores: Scores) -> None:
        entry = {"kind": "eval", "step": step, "data": data, "weights": weights, "samples": scores.samples}
        self._write(entry | {"val_loss": scores.loss, "metrics": scores.metrics, **scores.details})

    def _write(self, entry: Entry) -> None:
        if _identity(entry) in self._written:
            return
        entry = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in entry.items()}
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(_line(entry))
        if self._events is not None:
            self._events.add(entry["step"], _scalars(entry))
        self._trackers.add(entry["step"], _scalars(entry))


def _line(entry: Entry) -> str:
    return json.dumps(entry) + "\n"


def _identity(entry: Entry) -> tuple[object, ...]:
    return tuple(entry.get(key) for key in ("kind", "step", "data", "weights"))


def _scalars(entry: Entry) -> dict[str, float]:
    if entry["kind"] == "train":
        named = {f"train/{name}": value for name, value in entry.items() if name not in ("kind", "step")}
    else:
        metrics = entry["metrics"] | {"loss": entry["val_loss"]}
        named = {f"{entry['data']}/{entry['weights']}/{name}": value for name, value in metrics.items()}
    return {tag: float(value) for tag, value in named.items() if value is not None}


def read_entries(path: Path) -> Iterator[Entry]:
    with writing(path):
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            entry = json.loads(line)
            _scalars(entry)
            entry["step"] = int(entry["step"])
        except (ValueError, LookupError, TypeError):
            if line.endswith(b"\n"):  # or it was only cut short by a kill, after the checkpoint
                log.warning(f"Line {number} of {path} is damaged, and is left out.")
        else:
            yield entry
