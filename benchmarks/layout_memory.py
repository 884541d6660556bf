"""What `parfocal plan` predicts, beside the peak tensor memory that real processes reach in the same run.

    python benchmarks/layout_memory.py [--device cuda]

On a CPU the peak comes from the allocator's own events, by way of the profiler; on a GPU from its peak counter.
"""

import argparse
import gc
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.core.messages import quiet
from parfocal.data.loader import Loader
from parfocal.distributed.launcher import run_job
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.shards import local
from parfocal.execution.executor import Executor
from parfocal.execution.network.transforms import KERNELS
from parfocal.execution.state import state_tensors
from parfocal.training.setup.assembly import assemble

COMMON = {
    "model.pretrained": False,
    "train.batch_size": 16,
    "train.norm_batch": 4,
    "execution.precision": "fp32",
    "execution.fast_paths": dict.fromkeys(KERNELS, False),  # as the planner traces
}
NETWORKS = {"vit_small_patch16_224": 128, "resnet50": 128}
LAYOUTS = {
    "one process": {"processes": 1, "micro_batch": 8},
    "recomputed": {"processes": 1, "micro_batch": 16, "recompute": True},
    "2 replicas": {"processes": 2, "micro_batch": 4},
    "2 shards": {"processes": 2, "micro_batch": 4, "shard": True},
    "2 stages": {"processes": 2, "micro_batch": 4, "pipeline": 2},
}


def measure(recipe, process_group):
    """The fullest rank's peak in its second step, and the most that any holds in weights and optimizer state."""
    on_cpu = process_group.device.type == "cpu"
    gc.collect()  # or an earlier layout's tensors would be freed during this one, and be taken off its peak
    # From before anything is built, since the profiler sees only what is made while it runs.
    with allocator_events() if on_cpu else nullcontext() as profiler:
        assembly = assemble(recipe)
        mesh = Mesh(process_group, assembly.layout(process_group))
        executor = Executor(assembly.task, assembly.profile, assembly.optimization, mesh, 0)
        batches = executor.batches(partial(assembly.load, Loader(0)), range(2))
        executor.step(next(batches))
        gc.collect()
        if not on_cpu:
            torch.cuda.reset_peak_memory_stats()
        with record_function("measured"):
            executor.step(next(batches))
    peak = profiled_peak(profiler.profiler.kineto_results.events()) if on_cpu else torch.cuda.max_memory_allocated()
    resting = sum(local(tensor).nbytes for tensor in state_tensors(executor).values())
    return [max(figures) for figures in zip(*process_group.gather((peak, resting)), strict=True)]


@contextmanager
def allocator_events():
    """The profiler misses what gloo's threads free, and would count it for ever. So this thread lets go last."""

    def outlasting(collective):
        def call(*args, async_op=False, **kwargs):
            work = collective(*args, async_op=True, **kwargs)
            work.wait()
            time.sleep(0.02)
            return work if async_op else None

        return call

    names = "all_gather_single", "reduce_scatter_single", "all_gather_into_tensor", "reduce_scatter_tensor"
    collectives = {name: outlasting(getattr(dist, name)) for name in [one for one in names if hasattr(dist, one)][:2]}
    with patch.multiple(dist, **collectives), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as events:
        yield events


def profiled_peak(events):
    start = next(event.start_ns() for event in events if event.name() == "measured")
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    totals = accumulate(size for _, size in changes)
    return max(total for (moment, _), total in zip(changes, totals, strict=True) if moment >= start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    print("| Network | Layout | Measured peak, MB | Predicted / measured | Weights and optimizer state / one process |")
    print("|---|---|---|---|---|")
    missed = []
    for network, size in NETWORKS.items():
        for name, layout in LAYOUTS.items():
            if device == "cuda" and layout["processes"] > torch.cuda.device_count():
                continue
            overrides = COMMON | {"model.name": network, "data.size": size, "execution.device": device}
            overrides |= {f"execution.{key}": value for key, value in layout.items()}
            recipe = load_recipe("synthetic", overrides)
            predicted = parfocal.plan("synthetic", overrides, devices=layout["processes"], memory="80GB").current
            peak, resting = run_job(partial(layout_memory.measure, recipe), recipe.execution, lambda _: None)
            if name == "one process":
                whole = resting
            if not 1 <= predicted.peak_memory / peak <= 1.05:
                missed.append(f"{network}, {name}: the prediction is low, or more than 5 % high")
            if name in ("2 shards", "2 stages") and resting / whole > 0.6:
                missed.append(f"{network}, {name}: a rank holds more than 60 %")
            print(
                f"| {network} | {name} | {peak / 1e6:.0f} | {predicted.peak_memory / peak:.2f} "
                f"| {resting / whole:.2f} |",
                flush=True,
            )
    start = time.perf_counter()
    large = {"model.name": "vit_large_patch16_224", "train.batch_size": 4096}
    proposal = parfocal.plan("synthetic", large, devices=64, memory="6GB").execution
    seconds = time.perf_counter() - start
    print(f"\nViT-L on 64 devices of 6 GB, in {seconds:.0f} s: {proposal}")
    missed += ["plan took more than a minute"] * (seconds > 60)
    print("\n".join(["Targets missed:", *missed]) if missed else "Every target is met.")


if __name__ == "__main__":
    import layout_memory  # the ranks find `measure` by its module's name, which must not be __main__

    with quiet():
        main()
