"""Training speed and peak memory of layouts on CUDA devices, as ratios to fp32 on one device in the same run.

    python benchmarks/gpu_layouts.py [MODEL]

One batch is made once and used for every step, so that the loader plays no part.
"""

import os
import sys
import time
from functools import partial

import torch

from parfocal.config.loader import load_recipe
from parfocal.core.messages import quiet
from parfocal.data.loader import Loader
from parfocal.distributed.launcher import launch
from parfocal.distributed.mesh import Mesh
from parfocal.execution.executor import Executor
from parfocal.training.setup.assembly import assemble

IS_REHEARSAL = bool(os.environ.get("PARFOCAL_REHEARSAL"))
"""On the CPU, in little, to see that it runs."""
DEVICE, DEVICES = ("cpu", 2) if IS_REHEARSAL else ("cuda", torch.cuda.device_count())
BATCH, SIZE, WARM_UP, TIMED = (8, 32, 1, 1) if IS_REHEARSAL else (256, 224, 5, 20)
LAYOUTS = {
    "fp32": {"precision": "fp32"},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "bf16, half weights": {"precision": "bf16", "half": {"weights": True, "gradients": True}},
    "bf16, recomputed": {"precision": "bf16", "recompute": True},
    "bf16, 2 replicas": {"precision": "bf16", "processes": 2},
    "bf16, 2 shards": {"precision": "bf16", "processes": 2, "shard": True},
    "bf16, 2 stages": {"precision": "bf16", "processes": 2, "pipeline": 2},
    **({} if IS_REHEARSAL else {"bf16, compiled": {"precision": "bf16", "compile": True}}),  # last, as it takes longest
}


def measure(recipe, process_group):
    assembly = assemble(recipe)
    executor = Executor(
        assembly.task, assembly.profile, assembly.optimization, Mesh(process_group, assembly.layout(process_group)), 0
    )
    batch = next(executor.batches(partial(assembly.load, Loader(0, pinned=not IS_REHEARSAL)), range(1)))
    for count in (WARM_UP, TIMED):
        start = time.perf_counter()
        for _ in range(count):
            executor.step(batch)
        executor.read()  # which waits for the device
    peak = 1 if IS_REHEARSAL else torch.cuda.max_memory_allocated()
    return BATCH * TIMED / (time.perf_counter() - start), max(process_group.gather(peak))


def main(model):
    if not DEVICES:
        print("Skipped: there is no CUDA device.")
        return
    print(f"{model}, batch {BATCH}\n\n| Layout | Images/s | Speed / fp32 | Peak memory / fp32 |\n|---|---|---|---|")
    first = None
    for name, execution in LAYOUTS.items():
        if execution.get("processes", 1) <= DEVICES:
            overrides = {
                "model": {"name": model, "pretrained": False},
                "data.size": SIZE,
                "train": {"batch_size": BATCH, "norm_batch": BATCH // (1 if "processes" not in execution else 2)},
                "execution": execution,
            }
            recipe = load_recipe("synthetic", overrides)
            speed, peak = launch(partial(gpu_layouts.measure, recipe), recipe.execution.processes, DEVICE)
            first = first or (speed, peak)
            print(f"| {name} | {speed:,.0f} | {speed / first[0]:.2f} | {peak / first[1]:.2f} |", flush=True)


if __name__ == "__main__":
    import gpu_layouts  # the ranks find `measure` by its module's name, which must not be __main__

    with quiet():
        main(sys.argv[1] if len(sys.argv) > 1 else "vit_base_patch16_224")
