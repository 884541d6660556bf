"""Each fast path computes what the plain one does."""

import copy
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from kernels.placing import with_kernels
from torch import nn

from parfocal.execution.state import network_tensors
from parfocal.kernels.cpu_convolution import speed_up_convolutions
from parfocal.kernels.cpu_half import compute_in_fp32
from parfocal.kernels.cpu_linear import use_onednn

from support import (
    TINY_CNN,
    TINY_VIT,
    VIT_SHAPE,
    Bench,
    as_arguments,
    assert_identical,
    child_environment,
    start_command,
)


@pytest.mark.parametrize(
    "geometry",
    [{"kernel_size": 3, "padding": 1}, {"kernel_size": (3, 2), "stride": (2, 3), "padding": (0, 2), "bias": False}],
)
@pytest.mark.parametrize("winograd_from", [1, 128])
def test_patch_gradients_are_pytorchs(geometry, winograd_from, monkeypatch):
    layout = torch.channels_last
    for gate in ("products_gain", "has_onednn"):
        monkeypatch.setattr(f"parfocal.kernels.convolution_gradients.{gate}", lambda: True)
    monkeypatch.setattr("parfocal.kernels.convolution_gradients._WINOGRAD_CHANNELS", winograd_from)
    stock = nn.Conv2d(32, 5, **geometry).double().to(memory_format=layout)
    fast = copy.deepcopy(stock)
    speed_up_convolutions(fast)
    images = torch.randn(7, 32, 33, 30, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
    assert "_Convolution" in type(fast(images).grad_fn).__name__
    ours, theirs = (
        torch.autograd.grad(conv(images).sin().sum(), [images, *conv.parameters()]) for conv in (fast, stock)
    )
    torch.testing.assert_close(ours, theirs)


def assert_same_outputs_and_gradients(fast, stock, inputs, **tolerance):
    def results(network):
        outputs = network(inputs.requires_grad_())
        return outputs, torch.autograd.grad(outputs.sin().sum(), [inputs, *network.parameters()])

    torch.testing.assert_close(results(fast), results(stock), **tolerance)


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="it needs oneDNN")
def test_linear_layers_by_onednn_are_pytorchs(monkeypatch):
    monkeypatch.setattr("parfocal.kernels.cpu_linear.mkl_is_slow", lambda: True)
    stock = nn.Sequential(nn.Linear(9, 20), nn.Tanh(), nn.Linear(20, 7, bias=False), nn.Hardswish(inplace=True))
    use_onednn(fast := copy.deepcopy(stock))
    inputs = torch.randn(50, 9, 3).mT
    assert "_Linear" in type(fast[0](inputs).grad_fn).__name__
    assert_same_outputs_and_gradients(fast, stock, inputs, rtol=1e-4, atol=1e-4)


def test_half_precision_through_fp32_rounds_and_overflows_as_pytorchs():
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 2))
    compute_in_fp32(fast := copy.deepcopy(stock))
    images = torch.randn(2, 3, 5, 5)
    with torch.autocast("cpu", torch.float16):
        assert_same_outputs_and_gradients(fast, stock, images, rtol=5e-3, atol=2e-3)
        assert not torch.autograd.grad(fast(images).float().sum() * 6e4, fast[2].bias)[0].isfinite().any()


def test_relu6_keeps_no_copy_and_has_pytorchs_gradient():
    stock = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU6(inplace=True), nn.Conv2d(4, 2, 1))
    fast = with_kernels(stock)
    images = 9 * torch.randn(2, 3, 5, 5)
    clipped = fast[:2](images)
    assert clipped.grad_fn.saved_tensors[0].data_ptr() == clipped.data_ptr()
    assert_same_outputs_and_gradients(fast, stock, images)


@pytest.mark.parametrize(
    ("args", "tokens"),
    [({}, 1), ({"qk_norm": True, "init_values": 0.5, "reg_tokens": 2}, 1), ({"global_pool": "avg"}, 17)],
)
def test_the_last_block_serves_only_the_class_token_where_only_that_is_read(args, tokens):
    stock = timm.create_model("vit_tiny_patch16_224", img_size=16, num_classes=3, **VIT_SHAPE | args).double()
    fast = with_kernels(stock)
    images = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    assert fast.forward_features(images).shape[1] == tokens
    assert_same_outputs_and_gradients(fast, stock, images)


def test_the_class_token_keeps_its_dropout_masks():
    settings = TINY_VIT | {"model.args": TINY_VIT["model.args"] | {"attn_drop_rate": 0}, "optimizer.name": "sgd"}
    fast = Bench(settings)
    assert "forward" in vars(fast.network.blocks[-1])
    settings |= {"execution.fast_paths": {"class_token": False}}
    torch.testing.assert_close(fast.change(), Bench(settings).change(), rtol=1e-3, atol=1e-7)


def test_weights_are_channels_last_and_the_optimizer_is_fused():
    bench = Bench(TINY_CNN)
    assert bench.network.blocks[1].conv.weight.is_contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile() as profile:
        bench.change()
    assert "aten::_fused_adamw_" in {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop", "lars"])
def test_the_device_holds_back_a_non_finite_update_without_being_read(optimizer):
    benches = [Bench(TINY_CNN | {"optimizer.name": optimizer, "ema": 0.5}) for _ in range(2)]
    benches[0].executor.reads_each_step = False
    for bench in benches:
        for step in (0, 2):
            with bench.network.blocks[0].register_forward_hook(lambda _, __, output: output * torch.nan):
                assert not any(delta.any() for delta in bench.change(step).values())
            assert all(delta.any() for delta in bench.change(step + 1).values())
        assert bench.executor.read().skipped == 2
    assert_identical(benches[0].weights(), benches[1].weights())
    torch.testing.assert_close(*(network_tensors(bench.executor, "ema") for bench in benches))


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_the_allocator_is_set_by_the_command_and_never_by_a_program_that_imports_us():
    Path("spy.py").write_text(
        "import os\nfrom support.user_code import small_network\n"
        "open('seen', 'a').write(os.environ.get('GLIBC_TUNABLES', 'none'))"
    )
    arguments = [
        "train",
        "synthetic",
        *as_arguments(TINY_CNN),
        "model.name=spy:small_network",
        "model.args={}",
        "--dry-run",
    ]
    environment = {
        key: value for key, value in child_environment().items() if not key.startswith(("GLIBC_", "MALLOC_"))
    }
    program = f"import parfocal; parfocal.train('synthetic', {arguments[2:-1]}, dry_run=True)"
    for start in (["-c", program], ["-m", "parfocal", *arguments]):
        subprocess.run([sys.executable, *start], env=environment, check=True, stdout=subprocess.DEVNULL)
    assert Path("seen").read_text().startswith("noneglibc.malloc.mmap_max=0")


def test_a_strided_pointwise_convolution_of_few_channels_does_not_crash():
    own = {"model.name": "support.user_code:strided_pointwise", "model.args": {}, "data.size": 64}
    process = start_command("align", "synthetic", *as_arguments(TINY_CNN | own))
    assert process.wait(120) == 0, process.communicate()[1]
