"""These need a GPU, and some need two. Each skips without, unless `make gpu-check` rehearses them on the CPU."""

import os

import pytest
import torch

import parfocal
from parfocal.distributed.process_group import alone
from parfocal.kernels.synced_norm import _Portable

from support import TINY_DINO, TINY_FACES, TINY_RESNET, TINY_VIT, Bench, last_state, worst_error

DEVICE, GPUS = ("cpu", 2) if os.environ.get("PARFOCAL_REHEARSAL") else ("cuda", torch.cuda.device_count())
ON_CUDA = pytest.mark.skipif(DEVICE != "cuda", reason="nothing can stand in for CUDA here")
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a CUDA device")
ON_GPU = {"execution.device": DEVICE, "train.batch_size": 16, "train.norm_batch": 4, "ema": 0.9, "optimizer.clip": 1.0}
SAMPLED = {"recognize.classes": 101, "recognize.sample_ratio": 0.2}
NETWORKS = pytest.mark.parametrize("network", [TINY_VIT, TINY_RESNET], ids=["vit", "resnet"])


@NETWORKS
def test_the_gpu_computes_what_the_cpu_does(network):
    result = parfocal.align("synthetic", network | ON_GPU, reference_device="cpu")
    assert (result.aligned, result.precision) == (True, "fp32")  # not left to fp64, which would hide TF32


@pytest.mark.parametrize(
    "execution",
    [
        {"precision": "bf16", "micro_batch": 4},
        {"precision": "fp16", "recompute": True},
        {"precision": "bf16", "half": {"weights": True, "gradients": True, "optimizer_state": True}},
        {"precision": "fp32", "compile": True},
        {"precision": "fp32", "compile": True, "recompute": True},
    ],
)
def test_layouts_on_one_gpu(execution):
    assert parfocal.align("synthetic", TINY_VIT | ON_GPU | {f"execution.{k}": v for k, v in execution.items()}).aligned


@pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")
@NETWORKS
@pytest.mark.parametrize("layout", [{}, {"execution.shard": True}, {"execution.pipeline": 2}, {"train.norm_batch": 16}])
def test_layouts_on_two_gpus(network, layout):
    assert parfocal.align(
        "synthetic", network | ON_GPU | layout | {"execution.processes": 2, "execution.precision": "fp32"}
    ).aligned


@ON_CUDA
def test_the_portable_kernels_of_a_synchronised_norm_are_cudas():
    features, gradient = torch.randn(2, 6, 5, 4, 3, device="cuda")
    weight, bias, *running = torch.rand(4, 5, device="cuda")

    def results(kernels):
        own = torch.stack([torch.stack(kernels.batch_norm_stats(half, 1e-5)) for half in features.chunk(2)], 1)
        moved, counts = [one.clone() for one in running], torch.full((2,), 36.0, device="cuda")
        statistics = kernels.batch_norm_gather_stats_with_counts(features, *own, *moved, 0.1, 1e-5, counts)
        sums = kernels.batch_norm_backward_reduce(gradient, features, *statistics, weight, True, True, True)
        back = kernels.batch_norm_backward_elemt(gradient, features, *statistics, weight, *sums[:2], counts.int())
        return kernels.batch_norm_elemt(features, weight, bias, *statistics, 1e-5), moved, sums, back

    torch.testing.assert_close(results(_Portable), results(torch), rtol=1e-4, atol=1e-4)


@ON_CUDA
@NETWORKS
def test_an_update_never_waits_for_the_gpu(network):
    with alone("cuda") as process_group:
        bench = Bench(network | ON_GPU | {"augment.mixup": 1.0}, process_group)
        bench.executor.step(bench.batch(0).pin_memory())
        torch.cuda.set_sync_debug_mode("error")
        try:
            reading = bench.executor.ask()
            bench.executor.step(bench.batch(1).pin_memory())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < reading().means["loss"] != bench.executor.read().means["loss"] > 0


def test_a_run_moves_from_the_gpu_to_the_cpu_and_exports(photos):
    settings = TINY_VIT | {"train.steps": 6, "optimizer.name": "sgd", "execution.precision": "fp32"}
    parfocal.train(photos, settings, output="cpu")
    parfocal.train(
        photos, settings | {"execution.device": DEVICE, "train.stop_at": 3, "data.workers": 2}, output="both"
    )
    parfocal.train(photos, settings, output="both", resume=True)
    assert worst_error(last_state("both"), last_state("cpu")) < 1e-4
    assert parfocal.export("both").max_abs_error < 1e-4


@pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("layout", [{"execution.shard": True}, {"execution.pipeline": 2}])
def test_a_checkpoint_of_two_gpus_resumes_on_the_cpu(photos, layout):
    settings = TINY_VIT | {"train.steps": 6, "optimizer.name": "sgd", "execution.precision": "fp32"}
    parfocal.train(photos, settings, output="cpu")
    on_gpus = layout | {"execution.device": DEVICE, "execution.processes": 2, "train.stop_at": 3}
    parfocal.train(photos, settings | on_gpus, output="both")
    parfocal.train(photos, settings, output="both", resume=True)
    assert worst_error(last_state("both"), last_state("cpu")) < 1e-4


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        TINY_DINO,
        TINY_FACES | SAMPLED,
        TINY_FACES | SAMPLED | {"execution.centers": {"host": True, "precision": "bf16"}},
    ],
    ids=["dino", "centres", "centres on the host"],
)
def test_the_other_tasks_compute_what_the_cpu_does(settings, processes):
    if processes > GPUS:
        pytest.skip("needs two CUDA devices")
    on_gpus = {"execution.device": DEVICE, "execution.processes": processes, "train.norm_batch": 4}
    assert parfocal.align("synthetic", settings | on_gpus, reference_device="cpu").aligned
