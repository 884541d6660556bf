"""What the benchmarks share: running each side in a process of its own, in turn, and printing the ratios."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from parfocal.core.system.allocator import TUNABLES

WARM_UP = 3
"""Steps that are not timed."""
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_VALUE = "value: "
_EVALUATED = re.compile(r" on [\d,]+ validation images")


@dataclass(frozen=True)
class Measured:
    value: object
    said: list
    """Each line of its output, after the seconds since its start."""
    seconds: float
    """Of the whole process."""
    memory: float
    """The peak resident size in GB, of the fullest process."""
    began: float
    """On the wall clock."""


def measured(command, **environment):
    """Runs Python with these arguments."""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    quiet = {"PYTHONPATH": paths, "LIGHTLY_DID_VERSION_CHECK": "True"}  # or lightly asks its server for news
    began = time.time()
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([sys.executable, *map(str, command)], env=os.environ | quiet | environment, **pipes)
    said = [(time.perf_counter() - start, line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}\n{''.join(line for _, line in said[-30:])}")
    value = next((json.loads(line.removeprefix(_VALUE)) for _, line in said if line.startswith(_VALUE)), None)
    return Measured(value, said, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, began)


def called(function, *arguments, tuned_allocator=False, **environment):
    """Calls `module.function` in a new process. The value is what it returns."""
    module = function.partition(".")[0]
    program = f"import json, {module}; print({_VALUE!r} + json.dumps({function}(*{arguments!r})))"
    return measured(["-c", program], GLIBC_TUNABLES=TUNABLES if tuned_allocator else "", **environment)


def trained(recipe, output=None, **environment):
    """Runs the `train` command. The value is the entries of the run's `metrics.jsonl`, with each evaluation's time."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.json").write_text(json.dumps(recipe))
        output = output or Path(folder, "run")
        command = ["-m", "parfocal", "train", f"{folder}/recipe.json", "log.report=false", "-o", output]
        run = measured(command, **environment)
        entries = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
    times = (seconds for seconds, line in run.said if _EVALUATED.search(line))
    return replace(
        run, value=[entry | {"time": next(times)} if entry["kind"] == "eval" else entry for entry in entries]
    )


def training_speed(recipe, updates, **environment):
    """The value is images per second, over so many steps after the first few."""
    train = recipe["train"] | {"steps": 1000 + updates, "stop_at": WARM_UP + updates}
    every = max(count for count in range(1, WARM_UP + 1) if WARM_UP % count == 0 and updates % count == 0)
    run = trained(recipe | {"train": train, "log": {"every": every}}, **environment)
    speeds = [entry["images_per_second"] for entry in run.value if entry["kind"] == "train" and entry["step"] > WARM_UP]
    return replace(run, value=statistics.harmonic_mean(speeds))


def timed_steps(update, batches, updates, batch_size):
    """Images per second of a peer's loop, measured as `training_speed` does."""
    import torch

    for step, batch in zip(range(WARM_UP + updates), batches, strict=False):
        update(batch)
        if step + 1 in (WARM_UP, WARM_UP + updates) and torch.accelerator.is_available():
            torch.accelerator.synchronize()
        if step + 1 == WARM_UP:
            start = time.perf_counter()
        end = time.perf_counter()
    return (step + 1 - WARM_UP) * batch_size / (end - start)


def compare(work, sides, rounds):
    """Prints a row for each side. The first is Parfocal, and each ratio is its value over that side's in one round."""
    results = [[side() for side in sides.values()] for _ in range(rounds)]
    for place, name in enumerate(sides):
        own = [one[place] for one in results]
        ratios = sorted(one[0].value / one[place].value for one in results)
        ratio = f"{statistics.median(ratios):.2f} × ({ratios[0]:.2f} to {ratios[-1]:.2f})" if place else ""
        value, memory = statistics.median(one.value for one in own), max(one.memory for one in own)
        print(f"| {'' if place else work} | {name} | {value:,.1f} | {ratio} | {memory:.2f} |", flush=True)
    return statistics.median(one[0].value for one in results)


def heading(unit="Images/s"):
    print(f"\n| Work | Side | {unit} | Parfocal is | Peak GB |\n|---|---|---|---|---|", flush=True)


def device():
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
