"""`doctor`."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from parfocal.alignment.speed import beside_a_plain_loop
from parfocal.api.align import align
from parfocal.api.recipes import recipe_from
from parfocal.api.train import train
from parfocal.config.sections.execution import check_device_option
from parfocal.core.errors import first_line
from parfocal.core.messages import log, quiet
from parfocal.distributed.process_group import ProcessGroup, alone
from parfocal.kernels.cpu_half import is_slow
from parfocal.layout.devices import choose_precision, device_count, device_name, find_device
from parfocal.tasks import DEFAULT_TASK, task_spec, usable_tasks
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import describe_environment

_RESUME_LIMIT = 1e-3
"""On an accelerator, whose sums have no fixed order. A CPU must give the same bits."""

_USUAL = {"model.pretrained": False, "train.batch_size": 16, "log.report": False, "log.tensorboard": False}
_TIMED = _USUAL | {"model.name": "resnet18", "data.size": 224, "optimizer.name": "sgd"}

Trial = tuple[str, dict[str, Any]]
Verdict = tuple[bool | None, str]


@dataclass(frozen=True)
class Check:
    device: str
    name: str
    passed: bool | None
    """None for a measurement."""
    result: str
    seconds: float


@dataclass(frozen=True)
class DoctorResult:
    healthy: bool
    versions: dict[str, str]
    system: str
    devices: dict[str, str]
    checks: list[Check]

    @property
    def has_failed(self) -> bool:
        return not self.healthy


def doctor(*, device: str | None = None) -> DoctorResult:
    """Check, offline, that this machine trains rightly and fast: on its CPU and accelerators, or on `device`.

    Each task is aligned against the CPU in each precision, a run is resumed, and a step is timed beside a plain loop.
    """
    check_device_option("--device", device)
    present = [torch.device(kind, index) for kind in ("cuda", "xpu", "mps") for index in range(device_count(kind))]
    names = {str(one): device_name(one) for one in present}
    # One of each model: eight alike would take eight times as long, and tell little more.
    tried = (
        [find_device(device)]
        if device
        else [torch.device("cpu"), *{names[str(one)]: one for one in present[::-1]}.values()]
    )
    with tempfile.TemporaryDirectory(prefix="parfocal-") as folder:
        checks = [_outcome(one, *check) for one in tried for check in _checks(one, Path(folder))]
    about = describe_environment(ProcessGroup(torch.device("cpu")))
    cpu = f"{about['hardware']['cores']} cores, {torch.backends.cpu.get_cpu_capability()}"
    versions = about["packages"] | ({"cuda": torch.version.cuda} if device_count("cuda") else {})
    healthy = all(check.passed is not False for check in checks)
    return DoctorResult(healthy, versions, about["hardware"]["system"], {"cpu": cpu} | names, checks)


def _checks(device: torch.device, folder: Path) -> Iterator[tuple[str, Callable[[], Verdict]]]:
    trials = {name: trial(folder) for name in usable_tasks() if (trial := task_spec(name).trial)}
    for task, (source, settings) in trials.items():
        for precision in _precisions(device):
            keys = _USUAL | settings | {"task": task, "execution.device": str(device), "execution.precision": precision}
            yield f"align: {task}, {precision}", partial(_aligned, source, keys)
    yield "resume", partial(_resumed, trials[DEFAULT_TASK], device, folder)
    yield "speed: ResNet-18", partial(_speed, device)


def _precisions(device: torch.device) -> list[str]:
    if device.type == "cpu":
        return ["fp32", *["bf16"] * (not is_slow(device, torch.bfloat16))]
    return ["fp32", *["bf16"] * (device.type != "cuda" or choose_precision("auto", device) == "bf16"), "fp16"]


def _outcome(device: torch.device, name: str, check: Callable[[], Verdict]) -> Check:
    log.info(f"{device}: {name}")
    start = time.perf_counter()
    try:
        with quiet():
            passed, result = check()
    except Exception as error:  # the other checks may tell why
        passed, result = False, f"{type(error).__name__}: {first_line(error)}"
    return Check(str(device), name, passed, result, round(time.perf_counter() - start, 1))


def _aligned(source: str, settings: dict[str, Any]) -> Verdict:
    found = align(source, settings, updates=2, reference_device="cpu")
    place = f", first in {found.first_departure}" if found.first_departure and not found.aligned else ""
    return found.aligned, f"error {found.worst.error:.0e}, limit {found.limit:.0e} in {found.precision}{place}"


def _resumed(trial: Trial, device: torch.device, folder: Path) -> Verdict:
    source, settings = trial
    settings = _USUAL | settings | {"train.steps": 6, "optimizer.name": "sgd", "data.val": 0, "data.workers": 1}
    settings |= {"execution.device": str(device), "execution.precision": "fp32"}
    whole, parts = (RunFolder(folder / f"{name}-{device.type}-{device.index}") for name in ("whole", "parts"))
    train(source, settings, output=whole.path)
    for stop in (3, None):
        train(source, settings | {"train.stop_at": stop, "data.workers": 0}, output=parts.path, resume=True)
    expected, found = (
        torch.cat([tensor.flatten().double() for _, tensor in sorted(load(run.weights.read_bytes()).items())])
        for run in (whole, parts)
    )
    error = float((found - expected).norm() / expected.norm())
    return error <= (0 if device.type == "cpu" else _RESUME_LIMIT), f"error {error:.0e}" if error else "the same bits"


def _speed(device: torch.device) -> Verdict:
    batch, rounds, steps = (8, 4, 1) if device.type == "cpu" else (64, 6, 10)
    recipe = recipe_from(
        "synthetic", _TIMED | {"train.batch_size": batch, "execution.device": str(device)}, trust_code=False
    )
    with alone(str(device)) as process_group:
        speed = beside_a_plain_loop(recipe, process_group, rounds, steps)
    return None, f"{speed.images_per_second:,.0f} images/s in {speed.precision}, {speed.ratios[1]:.2f} × a plain loop"
