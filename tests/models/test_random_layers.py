"""BatchNorm groups and keyed random layers, which make a step independent of its micro-batches."""

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from parfocal import BadInputError
from parfocal.models.analysis.profile import profile_network
from parfocal.models.layers.dropout import RandomLayers
from parfocal.models.layers.noise import as_uniform, keyed_numbers, sample_keys

from support import TINY_CNN, TINY_RESNET, TINY_VIT, VIT_DROPOUT, VIT_SHAPE, Bench, worst_error

ONE_BIG_STEP = {"train.batch_size": 32, "optimizer.name": "sgd", "optimizer.lr": 10, "schedule.warmup": 0}
MIXED = ONE_BIG_STEP | {"augment.mixup": 0.8}


def change(settings, micro_batch):
    return Bench(settings | {"execution.micro_batch": micro_batch}).change()


@pytest.mark.parametrize("micro_batch", [8, 5])
def test_a_vit_with_dropout_gets_the_same_update(micro_batch):
    assert worst_error(change(TINY_VIT | MIXED, micro_batch), change(TINY_VIT | MIXED, 32)) < 3e-5


def test_that_update_does_depend_on_the_dropout():
    assert worst_error(change(TINY_VIT | MIXED | {"model.args": VIT_SHAPE}, 32), change(TINY_VIT | MIXED, 32)) > 0.1


@pytest.mark.parametrize("micro_batch", [16, 24, 32])
def test_a_resnet_gets_the_same_update_and_statistics(micro_batch):
    settings = TINY_RESNET | MIXED | {"train.norm_batch": 8}
    assert worst_error(change(settings, micro_batch), change(settings, 8)) < 3e-5


@pytest.mark.parametrize(
    "model",
    [
        {"model.name": "support.user_code:SharedDropout", "model.args": {}},
        {"model.args": VIT_SHAPE | {"patch_drop_rate": 0.5}},
        {
            "model.name": "swin_tiny_patch4_window7_224",
            "model.args": {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2, "attn_drop_rate": 0.2},
        },
    ],
    ids=["called-twice", "patch-dropout", "windows-in-the-batch-axis"],
)
def test_awkward_random_layers_get_the_same_update(model):
    assert worst_error(change(TINY_VIT | ONE_BIG_STEP | model, 5), change(TINY_VIT | ONE_BIG_STEP | model, 32)) < 3e-5


def test_groups_match_stock_batch_norm_on_each_group():
    bench = Bench(TINY_CNN | ONE_BIG_STEP | {"train.norm_batch": 8, "optimizer.weight_decay": 0})
    stock, batch, before = timm.create_model("cnn_mini", widths=[8, 8, 8]), bench.batch(0), bench.weights()
    stock.load_state_dict(before)
    for module in stock.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None  # the plain mean over the groups
    for images, labels in zip(batch.images[0].split(8), batch.labels.split(8), strict=True):
        (functional.cross_entropy(stock(images / 127.5 - 1), labels, label_smoothing=0.1) / 4).backward()
    expected = {name: -10 * weight.grad for name, weight in stock.named_parameters()}
    for name, mean in stock.named_buffers():
        expected[name] = (1 - 0.9**4) * (mean - before[name]) if mean.is_floating_point() else mean
    assert worst_error(bench.change(), expected) < 3e-5


@pytest.mark.parametrize(
    ("batch_size", "norm_batch"), [(64, 64), (256, 256), (384, 192), (1024, 256), (257, 257), (4, 4)]
)
def test_the_automatic_norm_batch(batch_size, norm_batch):
    assert Bench(TINY_CNN | {"train.batch_size": batch_size}).assembly.recipe.train.norm_batch == norm_batch


def test_a_micro_batch_that_would_split_a_group_is_refused_with_what_would_work():
    with pytest.raises(BadInputError, match=r"execution.micro_batch=16, or train.norm_batch=8"):
        change(TINY_CNN | ONE_BIG_STEP | {"train.norm_batch": 16}, 8)


def test_a_group_that_would_not_fit_is_recomputed_unless_that_is_refused(monkeypatch):
    assert not Bench(TINY_RESNET).executor.mesh.layout.recomputed
    monkeypatch.setattr("parfocal.layout.arrangement._CPU_GROUP_BYTES", 1000)
    assert Bench(TINY_RESNET).executor.mesh.layout.recomputed
    assert not Bench(TINY_RESNET | {"execution.recompute": False}).executor.mesh.layout.recomputed


@pytest.mark.parametrize(("keys", "group"), [({}, 32), ({"train.norm_batch": 64}, 64), ({"augment.mix_group": 4}, 4)])
def test_mixing_pairs_few_samples_so_that_a_replica_need_not_load_the_whole_batch(keys, group):
    assert Bench(TINY_CNN | MIXED | {"train.batch_size": 128} | keys).assembly.task.sample_group == group


def test_a_mixing_group_must_divide_the_batch():
    with pytest.raises(BadInputError, match=r"augment.mix_group \(5\) must divide"):
        Bench(TINY_CNN | MIXED | {"augment.mix_group": 5})


def keyed(network, inputs, positions=None, view=0, masks="table", call=lambda network: network):
    layers = RandomLayers(network, profile_network(network, inputs[:2]).random_layers, masks)
    keys = sample_keys(0, positions or range(len(inputs)), range(view, view + 1))
    with layers.keyed(layers.on_device(keys, inputs.device)):
        return call(network)(inputs)


@pytest.mark.parametrize("masks", ["auto", "hash"])
def test_the_masks_of_a_stored_run_are_those_of_the_first_release(masks):
    kept = keyed(nn.Sequential(nn.Dropout()), torch.ones(3, 24), masks=masks) > 0
    rows = ["011101011100001110100000", "110110011100100010000010", "010101100110000001010111"]
    assert kept.tolist() == [[digit == "1" for digit in row] for row in rows]


@pytest.mark.parametrize("masks", ["table", "hash"])
def test_so_is_stochastic_depth_in_every_run(masks):
    kept = keyed(nn.Sequential(timm.layers.DropPath(0.5)), torch.ones(24, 1), masks=masks) > 0
    assert "".join(str(int(one)) for one in kept) == "010101001100100010111100"


def test_a_new_run_takes_its_masks_from_the_table():
    assert Bench(TINY_VIT).assembly.recipe.train.masks == "table"
    assert (
        worst_error(change(TINY_VIT | ONE_BIG_STEP | {"train.masks": "hash"}, 32), change(TINY_VIT | ONE_BIG_STEP, 32))
        > 0.1
    )


@pytest.mark.parametrize("masks", ["table", "hash"])
def test_the_compiler_sees_all_of_the_random_layers_and_gets_the_same_masks(masks):
    def network():
        return nn.Sequential(nn.Dropout(0.3), timm.layers.DropPath(0.2), nn.Dropout2d(0.1))

    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, inputs = [], torch.randn(9, 5, 3, 7, requires_grad=True)
    torch.compiler.reset()
    compiled = keyed(
        network(), inputs, masks=masks, call=lambda one: torch.compile(one, backend=backend, fullgraph=True)
    )
    eager = keyed(network(), inputs, masks=masks)
    assert len(graphs) == 1
    assert not any("parfocal" in str(node.target) for node in graphs[0].graph.nodes)
    assert torch.equal(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(one.sin().sum(), inputs) for one in (compiled, eager)))


def test_keyed_dropout_keeps_the_right_share_and_the_mean():
    output = keyed(nn.Sequential(nn.Dropout(0.3)), torch.ones(64, 4000))
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert float((output == 0).float().mean()) == pytest.approx(0.3, abs=0.004)


def test_masks_differ_by_sample_view_layer_and_call():
    def kept(network, **where):
        return keyed(network, torch.ones(2, 4000), **where) > 0

    one, shared = kept(nn.Sequential(nn.Dropout())), nn.Dropout()
    others = [one.flip(0), kept(nn.Sequential(nn.Dropout()), view=1), kept(nn.Sequential(nn.Identity(), nn.Dropout()))]
    assert [float((one == other).float().mean()) for other in others] == pytest.approx([0.5] * 3, abs=0.03)
    assert float(kept(nn.Sequential(shared, shared)).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert torch.equal(kept(nn.Sequential(nn.Dropout()), positions=range(1, 3))[0], one[1])


def test_keyed_numbers_are_uniform_and_uncorrelated():
    values = as_uniform(keyed_numbers(sample_keys(0, range(256), range(1))[..., None], 1, torch.arange(2048)))
    chi_square = ((values.histc(64, 0, 1) - 8192).square() / 8192).sum()
    assert 30 < chi_square < 110
    for matrix in (values, values.T[:256]):
        correlations = torch.corrcoef(matrix).fill_diagonal_(0)
        assert correlations.abs().max() < 5.5 / matrix.shape[1] ** 0.5


def test_attention_with_vanishing_dropout_is_pytorchs_attention():
    network = timm.create_model("vit_tiny_patch16_224", img_size=16, **VIT_SHAPE, **dict.fromkeys(VIT_DROPOUT, 1e-12))
    images = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = network.eval()(images)
    assert "blocks.0.attn" in profile_network(network, images).drawing
    torch.testing.assert_close(keyed(network, images), expected)
