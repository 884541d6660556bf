"""Training speed and peak memory of layouts on CUDA devices, as ratios to fp32 on one device in the same run.

    python benchmarks/gpu_layouts.py [MODEL]

One batch is made once and used for every step, so that the loader plays no part.
"""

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

BATCH, WARM_UP, TIMED = 256, 5, 20
LAYOUTS = {
    "fp32": {"precision": "fp32"},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "bf16, half weights": {"precision": "bf16", "half": {"weights": True, "gradients": True}},
    "bf16, recomputed": {"precision": "bf16", "recompute": True},
    "bf16, compiled": {"precision": "bf16", "compile": True},
    "bf16, 2 replicas": {"precision": "bf16", "processes": 2},
    "bf16, 2 shards": {"precision": "bf16", "processes": 2, "shard": True},
    "bf16, 2 stages": {"precision": "bf16", "processes": 2, "pipeline": 2},
}


def measure(recipe, process_group):
    assembly = assemble(recipe)
    executor = Executor(
        assembly.task, assembly.profile, assembly.optimization, Mesh(process_group, assembly.layout(process_group)), 0
    )
    batch = next(executor.batches(partial(assembly.load, Loader(0, pinned=True)), range(1)))
    for count in (WARM_UP, TIMED):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for _ in range(count):
            executor.step(batch)
        torch.cuda.synchronize()
    return BATCH * TIMED / (time.perf_counter() - start), max(process_group.gather(torch.cuda.max_memory_allocated()))


def main(model):
    if not torch.cuda.device_count():
        print("Skipped: there is no CUDA device.")
        return
    print(f"{model}, batch {BATCH}\n\n| Layout | Images/s | Speed / fp32 | Peak memory / fp32 |\n|---|---|---|---|")
    first = None
    for name, execution in LAYOUTS.items():
        if execution.get("processes", 1) <= torch.cuda.device_count():
            overrides = {
                "model": {"name": model, "pretrained": False},
                "train.batch_size": BATCH,
                "execution": execution,
            }
            recipe = load_recipe("synthetic", overrides)
            speed, peak = launch(partial(gpu_layouts.measure, recipe), recipe.execution.processes, "cuda")
            first = first or (speed, peak)
            print(f"| {name} | {speed:,.0f} | {speed / first[0]:.2f} | {peak / first[1]:.2f} |", flush=True)


if __name__ == "__main__":
    import gpu_layouts  # the ranks find `measure` by its module's name, which must not be __main__

    with quiet():
        main(sys.argv[1] if len(sys.argv) > 1 else "vit_base_patch16_224")
