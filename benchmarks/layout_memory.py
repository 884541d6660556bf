"""What `parfocal plan` predicts, beside the peak tensor memory that real processes reach in the same run.

    python benchmarks/layout_memory.py [--device cuda]

On a CPU the peak comes from the allocator's own events, by way of the profiler; on a GPU from its peak counter.
"""

import argparse
import gc
import time
from functools import partial
from itertools import accumulate

import torch

import parfocal
from parfocal.core.messages import quiet
from parfocal.data.loading import Loader
from parfocal.engine.assembly import assemble
from parfocal.execution.executor import Executor
from parfocal.execution.launching import run_job
from parfocal.execution.sharded import local
from parfocal.execution.state import state_tensors
from parfocal.execution.world import World
from parfocal.recipe.loading import load_recipe

COMMON = {"model.pretrained": False, "train.batch_size": 16, "train.norm_batch": 4, "execution.precision": "fp32"}
NETWORKS = {"vit_small_patch16_224": 128, "resnet50": 128}
LAYOUTS = {
    "one process": {"processes": 1, "micro_batch": 8},
    "recomputed": {"processes": 1, "micro_batch": 16, "recompute": True},
    "2 replicas": {"processes": 2, "micro_batch": 4},
    "2 shards": {"processes": 2, "micro_batch": 4, "shard": True},
    "2 stages": {"processes": 2, "micro_batch": 4, "pipeline": 2},
}


def measure(recipe, team):
    """The fullest rank's peak in its second update, and the most that any holds in weights and optimizer state."""
    assembly = assemble(recipe)
    executor = Executor(assembly.task, assembly.survey, assembly.optimization, World(team, assembly.layout(team)), 0)
    batches = executor.batches(partial(assembly.load, Loader(0)), range(2))
    executor.update(next(batches))
    gc.collect()
    resting = sum(local(tensor).nbytes for tensor in state_tensors(executor).values())
    if team.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        executor.update(next(batches))
        peak = torch.cuda.max_memory_allocated()
    else:
        # The profiler sees only what is made while it runs, so what is alive already is counted first.
        alive = {s.data_ptr(): s.nbytes() for s in storages()}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            executor.update(next(batches))
        events = sorted(
            (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
        )
        peak = sum(alive.values()) + max(accumulate(event.nbytes() for event in events))
        if team.size > 1 and hasattr(executor.placed["raw"].entry, "reducer"):  # DDP's buckets are no Python objects
            peak += sum(weight.nbytes for weight in executor.stepper.weights.values())
    return [max(figures) for figures in zip(*team.gather((peak, resting)), strict=True)]


def storages():
    tensors = (found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter))
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    print("| Network | Layout | Measured peak, MB | Predicted / measured | Weights and optimizer state / one process |")
    print("|---|---|---|---|---|")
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
            print(
                f"| {network} | {name} | {peak / 1e6:.0f} | {predicted.peak_memory / peak:.2f} "
                f"| {resting / whole:.2f} |",
                flush=True,
            )
    start = time.perf_counter()
    large = {"model.name": "vit_large_patch16_224", "train.batch_size": 4096}
    proposal = parfocal.plan("synthetic", large, devices=64, memory="6GB").execution
    print(f"\nViT-L on 64 devices of 6 GB, in {time.perf_counter() - start:.0f} s: {proposal}")


if __name__ == "__main__":
    import layout_memory  # the ranks find `measure` by its module's name, which must not be __main__

    with quiet():
        main()
