"""`metrics.jsonl` and TensorBoard."""

import json
import math
from collections.abc import Mapping
from typing import Any

from parfocal.core.contracts import Scores
from parfocal.core.errors import RunFailedError
from parfocal.core.files import write_text
from parfocal.engine.run_folder import RunFolder


class MetricsLog:
    """Opened at a step, it forgets what was logged after it, so that a resume leaves no repeats."""

    def __init__(self, folder: RunFolder, step: int | None, *, tensorboard: bool) -> None:
        self._path = folder.metrics
        lines = self._path.read_text(encoding="utf-8").splitlines() if step is not None and self._path.exists() else []
        kept = [(line, entry) for line in lines if (entry := _parsed(line)) and entry["step"] <= step]
        write_text(self._path, "".join(f"{line}\n" for line, _ in kept))
        self._written = {_identity(entry) for _, entry in kept if entry["step"] == step}
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder.tensorboard), purge_step=0 if step is None else step + 1)

    def update(self, step: int, figures: Mapping[str, float]) -> None:
        self._write({"kind": "train", "step": step, **figures}, {f"train/{name}": v for name, v in figures.items()})

    def evaluation(self, step: int, data: str, weights: str, scores: Scores) -> None:
        entry = {"kind": "eval", "step": step, "data": data, "weights": weights, "samples": scores.samples}
        scalars = scores.metrics | ({} if scores.loss is None else {"loss": scores.loss})
        self._write(
            entry | {"val_loss": scores.loss, "metrics": scores.metrics, **scores.details},
            {f"{data}/{weights}/{name}": value for name, value in scalars.items()},
        )

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _write(self, entry: dict[str, Any], scalars: Mapping[str, float]) -> None:
        if _identity(entry) in self._written:
            return
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in entry.items()}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")
        except OSError as error:
            raise RunFailedError(
                f"Cannot write {self._path}: {error.strerror}. Make room, and add --resume."
            ) from error
        for tag, value in scalars.items() if self._board is not None else ():
            self._board.add_scalar(tag, value, entry["step"])  # type: ignore[union-attr]


def _identity(entry: Mapping[str, Any]) -> tuple[object, ...]:
    return tuple(entry.get(key) for key in ("kind", "step", "data", "weights"))


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:  # cut short by a kill
        return None
