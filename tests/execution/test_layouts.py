"""What one process can show about layouts: refusals, cuts, precision, recomputation and devices."""

import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.config.sections.execution import LossScale
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.state import state_tensors
from parfocal.execution.step_metrics import MetricSums
from parfocal.execution.update.loss_scaler import LossScaler
from parfocal.layout.arrangement import Machine, arrange
from parfocal.layout.blocks import choose_cuts, find_blocks
from parfocal.layout.partition import Root, cut_network
from parfocal.models.analysis.profile import profile_network
from parfocal.models.freeze import set_training
from parfocal.models.layers.dropout import RandomLayers
from parfocal.models.layers.noise import sample_keys
from parfocal.training.setup.assembly import assemble

from support import TINY_CNN, TINY_DINO, TINY_FACES, TINY_RESNET, TINY_VIT, Bench, assert_identical, worst_error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            TINY_VIT | {"execution.pipeline": ["block.2"]},
            r"Did you mean 'blocks.2'.*can start at: .*blocks.0, blocks.1",
        ),
        (
            TINY_VIT | {"execution.pipeline": ["blocks.2", "blocks.1"]},
            r"'blocks.1' does not come after 'blocks.2'.*blocks.3",
        ),
        (TINY_VIT | {"execution.pipeline": ["blocks", "blocks.0"]}, "does not come after 'blocks'"),
        (TINY_VIT | {"execution.pipeline": ["patch_embed"]}, "the start of the network"),
        (TINY_VIT | {"execution.pipeline": 9}, "at most 5 stages"),
        (TINY_VIT | {"execution.pipeline": 2, "execution.processes": 3}, r"execution.processes=2 or 4"),
        (TINY_VIT | {"execution.processes": 3}, r"among 3 replicas. The nearest that can is train.batch_size=9"),
        (TINY_VIT | {"execution.processes": 4, "execution.shard": 3}, "Use one of 2, 4"),
        (TINY_VIT | {"execution.pipeline": 2, "execution.micro_batch": 3}, r"equal micro-batches.*micro_batch=2"),
        (TINY_VIT | {"execution.recompute": ["layer1"]}, "execution.recompute: the pattern 'layer1' matches nothing"),
        (TINY_VIT | {"execution.half.never": ["fc"]}, "execution.half.never"),
        (TINY_VIT | {"execution.device": "cuda:60"}, "execution.device"),
        (
            TINY_CNN | {"train.batch_size": 24, "train.norm_batch": 8},
            r"batch_size=32 with train.norm_batch=8.*norm_batch=6",
        ),
        (
            TINY_CNN
            | {"model.name": "support.user_code:Untraceable", "model.args": {}, "execution.pipeline": ["head"]},
            "cannot be traced",
        ),
    ],
)
def test_what_cannot_be_laid_out_is_refused_before_any_rank_starts(settings, message, monkeypatch, tmp_path):
    monkeypatch.setattr("parfocal.distributed.launcher.launch", lambda *_: pytest.fail("ranks were started"))
    with pytest.raises(BadInputError, match=message):
        parfocal.train("synthetic", {"execution.processes": 2} | settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    [
        *("test_resnet", "test_vit", "test_convnext", "test_efficientnet", "test_nfnet", "test_mambaout"),
        *(
            "mobilenetv3_small_050",
            "regnetx_002",
            "xcit_nano_12_p16_224",
            "levit_128s",
            "pit_ti_224",
            "edgenext_xx_small",
        ),
    ],
)
def test_timm_families_compute_the_same_once_cut(name):
    size = 224 if name.startswith(("levit", "pit")) else 160 if name == "test_vit" else 64
    network, images = timm.create_model(name, num_classes=5, drop_rate=0.2), torch.randn(2, 3, size, size)
    profile, names = profile_network(network, images), list(network.state_dict())
    masks, root = RandomLayers(network, profile.random_layers), Root(network)
    pieces = cut_network(root, choose_cuts(3, network, profile))
    for training in (False, True):
        set_training(network, training)
        with masks.keyed(sample_keys(0, range(2), range(1))):
            torch.testing.assert_close(pieces.run(root, range(3), (images,)), (network(images),))
    held = [
        {name for name, _ in network.named_parameters() if piece in pieces.users.get(name, {0})} for piece in range(3)
    ]
    assert all(held)
    assert sum(map(len, held)) == len(list(network.parameters()))
    assert list(network.state_dict()) == names


@pytest.mark.parametrize(
    ("name", "first", "count"),
    [("resnet18", "layer1.0", 8), ("convnext_atto", "stages.0.blocks.0", 12), ("vit_tiny_patch16_224", "blocks.0", 12)],
)
def test_blocks_are_found_and_stages_balanced(name, first, count):
    with torch.device("meta"):
        network = timm.create_model(name)
        profile = profile_network(network, torch.zeros(2, 3, 224, 224))
    blocks = [block for block in find_blocks(network, profile) if "downsample" not in block]
    assert (blocks[0], len(blocks)) == (first, count)
    if name.startswith("vit"):
        assert choose_cuts(4, network, profile) == ("blocks.3", "blocks.6", "blocks.9")


def test_recomputation_keeps_far_less_for_the_backward_pass():
    def kept(recompute):
        bench, sizes = Bench(TINY_VIT | {"execution.recompute": recompute}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            bench.change()
        return sum(sizes)

    assert kept(True) < 0.2 * kept(False) < kept(2) < 0.7 * kept(False)


def test_the_automatic_micro_batch_follows_the_memory_and_respects_norm_batch():
    assembly = assemble(load_recipe("synthetic", TINY_RESNET | {"train.batch_size": 240, "train.norm_batch": 12}))
    per_sample, recipe = assembly.profile.kept_bytes.total(), assembly.recipe
    sizes = [
        arrange(
            recipe.execution, recipe.train, assembly.task, assembly.profile, Machine(1, 1, "fp32", room * per_sample)
        ).micro_batch
        for room in (1, 100, 1000)
    ]
    assert sizes == [12, 48, 240]


def test_the_loss_scale_grows_and_backs_off_as_set():
    settings = LossScale(initial=8, maximum=48, growth=4, growth_interval=2, backoff=0.25, backoff_after=2)
    scaler, scales = LossScaler("fp16", settings, torch.device("cpu")), []
    for overflowed in (0, 0, 1, 0, 1, 1, 0, 0, 0, 0):
        scaler.record(torch.tensor(not overflowed))
        scales.append(float(scaler.scale))
    assert scales == [8, 32, 32, 32, 32, 8, 8, 32, 32, 48]


def test_an_overflow_moves_nothing_but_the_scale():
    bench = Bench(TINY_CNN | {"ema": 0.5, "execution.precision": "fp16", "execution.loss_scale.initial": 64})
    bench.change(0)
    before = {name: tensor.clone() for name, tensor in state_tensors(bench.executor).items()}
    bench.executor.scaler.scale = torch.tensor(2.0**24)
    bench.change(1)
    assert_identical(state_tensors(bench.executor), before)
    assert (float(bench.executor.scaler.scale), bench.executor.read().skipped) == (2.0**23, 1)


def test_a_figure_is_logged_as_it_was_in_its_own_step():
    sums, state = MetricSums(), torch.zeros(())
    for _ in range(4):
        sums.add({"state": state}, torch.tensor(True), None)
        state += 1
    assert sums.take().means == {"state": 1.5}


def test_an_accelerator_follows_overflows_without_being_read():
    settings = TINY_CNN | {"execution": {"precision": "fp16", "loss_scale": {"initial": 2**20, "growth_interval": 2}}}
    unread, read = Bench(settings), Bench(settings)
    unread.executor.reads_each_step = False
    for bench in (unread, read):
        for step in range(12):
            bench.executor.step(bench.batch(step))
    assert unread.executor.scaler.state() == read.executor.scaler.state()
    assert 0 < unread.executor.read().skipped == read.executor.read().skipped < 12
    assert_identical(unread.weights(), read.weights())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_class_centres_follow_a_precision_that_cannot_overflow(precision, monkeypatch):
    monkeypatch.setattr("parfocal.kernels.cpu_half.is_slow", lambda *_: False)
    settings = TINY_FACES | {"recognize.classes": 99, "execution.precision": precision}
    softmaxes = []
    for bench in (Bench(settings), Bench(settings | {"execution.precision": "fp32"})):
        centers, batch = bench.executor.centers, bench.batch(0)
        centers.begin(batch)
        embeddings = torch.randn(len(batch), centers.table.tensors["weight"].shape[1], generator=torch.Generator())
        losses, _ = centers.score(embeddings.requires_grad_(), batch.labels)
        gradient = torch.cat([part for _, _, part in centers.gradients()])
        softmaxes.append(
            {"loss": losses.detach(), "rows": gradient, "inputs": torch.autograd.grad(losses.sum(), embeddings)[0]}
        )
    error = worst_error(*softmaxes)
    assert 1e-4 < error < 4e-2 if precision == "bf16" else error == 0


@pytest.mark.parametrize("depths", [[1, 1, 1, 1], [3, 3, 3, 3]])
def test_a_step_adds_few_operators_to_the_networks_own_however_deep_it_is(depths):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.count += not func.is_view and any(getattr(leaf, "is_meta", 0) for leaf in tree_leaves(result))
            return result

    model = {"model.name": "resnet10t", "model.args": {"layers": depths, "channels": [8] * 4}, "train.batch_size": 128}
    bench = Bench(TINY_CNN | model | {"train.norm_batch": "auto"}, ProcessGroup(torch.device("meta")))
    batch, plain = bench.batch(0), timm.create_model("resnet10t", **model["model.args"]).to("meta")
    bench.executor.backward(batch)
    with Counting() as ours:
        bench.executor.backward(batch)
    with Counting() as theirs:
        plain(torch.empty(128, 3, 16, 16, device="meta")).sum().backward()
    assert ours.count <= theirs.count + 30


def test_half_precision_stores_and_computes_where_it_is_told_to():
    half = {
        "weights": True,
        "gradients": True,
        "optimizer_state": True,
        "never": ["blocks.0.mlp"],
        "always": ["blocks.1.norm1"],
    }
    bench, computed = Bench(TINY_VIT | {"execution.precision": "bf16", "execution.half": half}), {}
    for name in ("blocks.0.mlp.fc1", "blocks.1.mlp.fc1"):
        bench.network.get_submodule(name).register_forward_hook(
            lambda _, __, y, name=name: computed.update({name: y.dtype})
        )
    pending = bench.executor.backward(bench.batch(0))
    weights, optimizer_step = bench.executor.optimizer_step.weights, bench.executor.optimizer_step
    assert {weight.grad.dtype for weight in weights.values()} == {torch.bfloat16}
    bench.executor.apply(pending)
    assert list(computed.values()) == [torch.float32, torch.bfloat16]
    names = ("head", "blocks.1.norm1", "blocks.0.norm1", "blocks.0.mlp.fc1")
    assert [weights[f"{name}.weight"].itemsize for name in names] == [2, 2, 4, 4]
    assert [optimizer_step.state["head.weight"][key].itemsize for key in ("exp_avg", "exp_avg_sq")] == [2, 4]
    assert optimizer_step.masters["head.weight"].dtype == pending.means["loss"].dtype == torch.float32


@pytest.mark.parametrize("recompute", [False, True])
def test_layer_norms_and_softmax_see_fp32_under_half_weights(recompute):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten.native_layer_norm.default, torch.ops.aten._softmax.default):
                seen.add((func.__name__, args[0].dtype))
            return func(*args, **(kwargs or {}))

    seen, half = set(), {"precision": "bf16", "half": {"weights": True}, "recompute": recompute, "device": "cpu"}
    bench = Bench(TINY_VIT | {"execution": half})
    with Seen():
        bench.change()
    assert seen == {("native_layer_norm.default", torch.float32), ("_softmax.default", torch.float32)}


class OneDevice(TorchDispatchMode):
    """Refuses what a GPU would refuse, and reads, which would stall it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, f"{func} mixes devices"
        result = func(*args, **(kwargs or {}))
        if any(tensor.is_meta for tensor in tensors):
            assert all(leaf.is_meta for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)), f"{func} reads"
        return result


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb"])
@pytest.mark.parametrize("network", [TINY_VIT, TINY_RESNET], ids=["vit", "resnet"])
def test_an_update_on_the_meta_device_neither_mixes_devices_nor_reads(network, optimizer):
    everything = {
        "augment": {"mixup": 1.0, "cutmix": 1.0},
        "classify.class_weights": "balanced",
        "optimizer": {"name": optimizer, "clip": {"norm": 1.0, "scope": "group"}},
        "ema": 0.9,
        "train.norm_batch": 2,
        "execution": {"micro_batch": 4, "recompute": 2, "pipeline": 2},
    }
    bench = Bench(network | everything, ProcessGroup(torch.device("meta")))
    batches = [bench.batch(step) for step in range(3)]
    with OneDevice():
        for batch in batches:
            bench.executor.step(batch)
    assert all(tensor.is_meta for name, tensor in state_tensors(bench.executor).items() if not name.endswith("/step"))
    assert bench.executor.optimizer_step.steps_taken == 3


@pytest.mark.parametrize(
    "settings",
    [
        TINY_DINO,
        TINY_DINO | {"dino.version": 2},
        TINY_CNN | {"custom_task": "execution.user_code:MaskedImages"},
        TINY_FACES | {"custom_task": "execution.user_code:CountsThrice"},
        TINY_FACES | {"recognize.classes": 99, "recognize.sample_ratio": 0.2, "execution.centers.precision": "bf16"},
        TINY_FACES | {"optimizer": {"name": "sgd", "clip": 1.0}},
    ],
    ids=["dino", "dinov2", "named tensors", "counted centres", "sampled centres", "all centres"],
)
def test_nor_does_an_update_of_the_other_tasks(settings):
    bench = Bench(settings, ProcessGroup(torch.device("meta")))
    batch = bench.batch(0)
    with OneDevice():
        bench.executor.step(batch)
    assert bench.executor.optimizer_step.steps_taken == 1
