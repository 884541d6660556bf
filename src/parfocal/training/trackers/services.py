"""MLflow and Weights & Biases. They get what `metrics.jsonl` gets, and no fault of theirs ends a run."""

import importlib.util
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from parfocal.config.recipe import Log, Recipe
from parfocal.config.validation import flat_keys
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.extras import needs_extra
from parfocal.core.io.files import read_text, read_versioned_json, write_json
from parfocal.core.messages import log
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import Status

TRACKERS_VERSION = 1
_USUAL_PROJECT = "parfocal"
_LONGEST_PARAMETER, _LONGEST_KEY = 6000, 250
_PROJECTS = {
    "mlflow": (r".{0,500}", "at most 500 characters"),
    "wandb": (r"[^/\\#?%:]{0,128}", "at most 128 characters, and none of / \\ # ? % :"),
}


class Tracker(Protocol):
    id: str

    def add(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def end(self, status: Status) -> None: ...


class _MLflow:
    def __init__(self, project: str, folder: RunFolder, recipe: Recipe, earlier: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient()
        if earlier is not None:
            self.id = earlier
            client.update_run(earlier, "RUNNING")
            return
        found = client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else client.create_experiment(project)
        self.id = client.create_run(experiment, run_name=folder.path.resolve().name).info.run_id
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in flat_keys(recipe)}
        client.log_batch(
            self.id, params=[mlflow.entities.Param(_as_key(k), v[:_LONGEST_PARAMETER]) for k, v in texts.items()]
        )

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [self._entities.Metric(_as_key(k), v, now, step) for k, v in scalars.items()]
        self._client.log_batch(self.id, metrics)

    def end(self, status: Status) -> None:
        self._client.set_terminated(self.id, {"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED"))


def _as_key(name: str) -> str:
    """MLflow takes a key for a path, and refuses a whole batch for one that is not in normal form."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[-_LONGEST_KEY:].split("/")
    return "/".join(part if part.strip(".") else part.replace(".", "_") for part in parts if part)


class _WandB:
    def __init__(self, project: str, folder: RunFolder, recipe: Recipe, earlier: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=project,
            name=folder.path.resolve().name,
            dir=folder.path,
            config=recipe.as_tree(),
            id=earlier,
            resume="allow" if earlier else None,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self.id = self._run.id
        # Its own step may never go back, as ours does on a resume.
        self._run.define_metric("*", step_metric="update")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"update": step, **scalars})

    def end(self, status: Status) -> None:
        self._run.finish(exit_code=int(status == "failed"))


_KINDS: dict[str, Callable[[str, RunFolder, Recipe, str | None], Tracker]] = {"mlflow": _MLflow, "wandb": _WandB}


def check_trackers(settings: Log) -> None:
    for name in _KINDS:
        if getattr(settings, name) and importlib.util.find_spec(name) is None:
            raise BadInputError(needs_extra(f"log.{name}", name))
        if isinstance(project := getattr(settings, name), str) and not re.fullmatch(_PROJECTS[name][0], project):
            raise BadInputError(f"log.{name}: the name of a project has {_PROJECTS[name][1]}.")


class Trackers:
    """Those that the recipe asks for. A resumed run goes on in the same entry of each."""

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._open: dict[str, Tracker] = {}
        self._sender = ThreadPoolExecutor(1, "trackers")
        """No step waits for a server."""
        path, known = folder.path / "trackers.json", dict[str, Any]()
        with suppress(BadInputError):
            known = read_versioned_json(read_text(path), path, TRACKERS_VERSION) if path.exists() else {}
        for name, kind in _KINDS.items():
            if asked := getattr(recipe.log, name):
                try:
                    self._open[name] = kind(_USUAL_PROJECT if asked is True else asked, folder, recipe, known.get(name))
                except Exception as error:
                    self._give_up(name, error)
        if self._open:
            write_json(path, known | {"version": TRACKERS_VERSION} | {n: one.id for n, one in self._open.items()})

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._open:
            self._sender.submit(self._each, lambda tracker: tracker.add(step, scalars))

    def end(self, status: Status) -> None:
        self._sender.shutdown()
        self._each(lambda tracker: tracker.end(status))

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        self._open.pop(name, None)
        log.warning(f"log.{name} failed, so training goes on without it. metrics.jsonl has all. {first_line(error)}")
