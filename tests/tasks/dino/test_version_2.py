"""DINOv2's objective: each term against a naive version, and the whole on every layout."""

import math
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.tasks.dino.loss import patch_loss
from parfocal.tasks.dino.v2.koleo import koleo_loss
from parfocal.tasks.dino.v2.masks import PatchMasks
from parfocal.training.setup.assembly import assemble

from support import TINY_DINO, Bench, assert_identical, last_state, logged, worst_error
from support.ranks import Align, on_ranks

VERSION_2 = TINY_DINO | {"dino.version": 2, "train.norm_batch": 4}


def naive_koleo(features):
    units = [one / one.norm() for one in features]
    nearest = [min((one - other).norm() for other in units if other is not one) for one in units]
    return -sum(distance.log() for distance in nearest) / len(units)


def cross_entropy(student, teacher, centre):
    return -(((teacher - centre) / 0.04).softmax(0) * (student / 0.1).log_softmax(0)).sum()


@given(st.integers(2, 30), st.integers(0, 99))
def test_koleo_and_its_gradient_are_the_naive_ones(samples, seed):
    features = torch.randn(samples, 5, generator=torch.Generator().manual_seed(seed)).double().requires_grad_()
    ours, naive = koleo_loss(functional.normalize(features)), naive_koleo(features)
    torch.testing.assert_close(ours, naive, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(one, features) for one in (ours, naive)), rtol=1e-5, atol=1e-6)


def test_koleo_of_a_square_is_the_log_of_its_side_and_copies_leave_it_finite():
    square = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    assert float(koleo_loss(square)) == pytest.approx(-math.log(2) / 2)
    copies = square[[0, 0, 1]].requires_grad_()
    (loss := koleo_loss(copies)).backward()
    assert loss.isfinite()
    assert copies.grad.isfinite().all()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 99))
def test_the_patch_loss_is_the_mean_over_each_images_own_patches(counts, seed):
    student, teacher = torch.randn(2, len(counts), 4, 7, generator=torch.Generator().manual_seed(seed)).double()
    naive = [sum(cross_entropy(student[i, j], teacher[i, j], 0) for j in range(n)) / n for i, n in enumerate(counts)]
    ours = patch_loss(student, (teacher / 0.04).softmax(2), torch.arange(4) < torch.tensor(counts)[:, None], 0.1)
    torch.testing.assert_close(ours, torch.stack(naive))


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([(0.1, 0.5), (0.3, 0.3), (0.01, 1.0)]), st.integers(0, 99))
def test_a_mask_has_its_count_of_patches_whatever_rows_are_asked_for_with_it(height, width, ratio, step):
    masks = PatchMasks(0, (height, width), ratio)
    patches, counts = masks.patches(step, range(6)), masks.counts(step, range(6))
    for own, count in zip(patches.tolist(), counts.tolist(), strict=True):
        assert max(1, int(ratio[0] * height * width)) <= count <= max(1, ratio[1] * height * width)
        assert len(set(own[:count])) == len(set(own)) == count
        assert set(own) <= set(range(height * width))
    for part in (masks.patches, masks.counts, masks.crops):
        assert torch.equal(part(step, range(2, 5)), part(step, range(6))[2:5])


def test_masks_are_blocks_of_a_tenth_to_a_half_anywhere_in_either_crop():
    masks, rows = PatchMasks(0, (16, 12), (0.1, 0.5)), range(400)
    patches = masks.patches(0, rows)
    grids = torch.zeros(400, 192).scatter(1, patches, 1).view(400, 16, 12)
    assert float(grids.mean()) == pytest.approx(0.3, abs=0.02)
    assert float(masks.crops(0, rows).float().mean()) == pytest.approx(0.5, abs=0.07)
    assert grids.sum(0).min() > 0
    # Among lone patches, a third would have a masked one below them.
    assert (grids[:, 1:] * grids[:, :-1]).sum() / grids.sum() > 0.6
    for other in (masks.patches(1, rows), PatchMasks(1, (16, 12), (0.1, 0.5)).patches(0, rows)):
        assert (other != patches).any(1).all()


class Naive:
    """A stock timm network and two heads, for one image at a time."""

    def __init__(self, network, arguments):
        self.weights = {name: one.detach().double().requires_grad_() for name, one in network.named_parameters()}
        self.vit = timm.create_model("vit_mini", num_classes=0, img_size=16, **arguments).double()
        self.vit.load_state_dict({name: self.weights[name] for name in self.vit.state_dict()})
        self.weights |= dict(self.vit.named_parameters())

    def tokens(self, image, masked=()):
        def hide(_, __, patches):
            token = self.weights["dino_mask.token"]
            return torch.stack([token if place in masked else one for place, one in enumerate(patches[0])])[None]

        with self.vit.patch_embed.register_forward_hook(hide):
            tokens = self.vit.forward_features(image[None])[0]
        return tokens[0], tokens[-16:]

    def head(self, name, token):
        for layer in (0, 2, 4):
            weight, bias = (self.weights[f"{name}.mlp.layers.{layer}.{part}"] for part in ("weight", "bias"))
            token = weight @ (functional.gelu(token) if layer else token) + bias
        return functional.cosine_similarity(self.weights[f"{name}.last_layer.weight"], token[None], eps=0)


@pytest.mark.parametrize("registers", [0, 2])
def test_a_step_is_that_of_naive_loops_over_stock_timm(registers):
    arguments = TINY_DINO["model.args"] | {"reg_tokens": registers}
    own = {"dino.views.local_crops": 1, "dino.views.local_size": 16, "dino.drop_path": 0, "dino.patch_weight": 0.7}
    bench = Bench(VERSION_2 | own | {"model.args": arguments, "execution.micro_batch": 4})
    torch.manual_seed(0)
    networks, state = [placed.network for placed in bench.executor.placed.values()], bench.executor.task_state
    for tensor in (*networks[0].parameters(), *networks[1].parameters(), *state.values()):
        tensor.detach().add_(torch.randn(tensor.shape) * 0.1 * (tensor.shape != (50, 1)))
    student, teacher = (Naive(network, arguments) for network in networks)
    centre, patch_centre = state["center"].double(), state["patch_center"].double()
    batch, masks = bench.batch(1), PatchMasks(0, (4, 4), (0.1, 0.5))
    data = bench.assembly.recipe.data
    images = (torch.stack(batch.images, 1) / 255 - torch.tensor(data.mean).view(3, 1, 1)).double()
    images /= torch.tensor(data.std).view(3, 1, 1)

    dino, ibot, features, patch_outputs = [], [], [], []
    for row, views in enumerate(images):
        crop, masked = int(masks.crops(1, range(8))[row]), set(masks.patches(1, range(8))[row].tolist())
        seen = [student.tokens(view, masked if place == crop else ()) for place, view in enumerate(views)]
        with torch.no_grad():
            known = [teacher.tokens(view) for view in views[:2]]
            targets = [teacher.head("dino_head", token) for token, _ in known]
            wanted = {patch: teacher.head("dino_patch_head", known[crop][1][patch]) for patch in masked}
        pairs = [(i, j) for i in range(2) for j in range(3) if i != j]
        dino += [cross_entropy(student.head("dino_head", seen[j][0]), targets[i], centre) for i, j in pairs]
        guesses = {patch: student.head("dino_patch_head", seen[crop][1][patch]) for patch in masked}
        ibot += [sum(cross_entropy(guesses[one], wanted[one], patch_centre) for one in masked) / len(masked), 0]
        features.append((seen[crop][0], seen[1 - crop][0]))
        patch_outputs += wanted.values()
    koleo = [naive_koleo(view) for start in (0, 4) for view in zip(*features[start : start + 4], strict=True)]
    terms = {"dino_loss": sum(dino) / len(dino), "patch_loss": sum(ibot) / 16, "koleo_loss": sum(koleo) / 2}
    terms["loss"] = terms["dino_loss"] + 0.7 * terms["patch_loss"] + 0.1 * terms["koleo_loss"]
    terms["loss"].backward()

    pending = bench.executor.backward(batch)
    assert {name: float(pending.means[name]) for name in terms} == pytest.approx(
        {name: float(term.detach()) for name, term in terms.items()}, rel=1e-5
    )
    gradients = {name: weight.grad for name, weight in networks[0].named_parameters() if weight.requires_grad}
    assert worst_error(gradients, {name: student.weights[name].grad for name in gradients}) < 1e-3
    bench.executor.apply(pending)
    expected = 0.9 * patch_centre + 0.1 * torch.stack(patch_outputs).mean(0)
    torch.testing.assert_close(state["patch_center"], expected.float())


def test_a_resume_is_exact_and_a_plain_timm_network_is_deployed(photos):
    settings = VERSION_2 | {"train.steps": 7, "evaluate.every": 0, "data.val": 0}
    parfocal.train(photos, settings, output="whole")
    parfocal.train(photos, settings | {"train.stop_at": 3}, output="parts")
    parfocal.train(photos, settings, output="parts", resume=True)
    assert_identical(last_state("parts"), state := last_state("whole"))
    assert all(state[name].any() for name in ("raw/dino_mask.token", "teacher/dino_mask.token", "task/patch_center"))
    assert logged("whole", "train")[0].keys() >= {"dino_loss", "patch_loss", "koleo_loss", "teacher_entropy"}
    stock = timm.create_model("vit_mini", num_classes=0, img_size=16, **TINY_DINO["model.args"])
    stock.load_state_dict(load_file("whole/model.safetensors"))


def test_both_last_layers_thaw_together():
    bench = Bench(VERSION_2 | {"dino.head.freeze": 1, "schedule": {"warmup": 0}})
    for step in (0, 1):
        change = bench.change(step)
        assert [bool(change[f"{head}.last_layer.weight"].any()) for head in ("dino_head", "dino_patch_head")] == [
            step
        ] * 2


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "vit_base_patch16_gap_224"])
def test_other_tokens_and_poolings_leave_the_trained_network_the_deployed_one(name):
    bench, images = Bench(VERSION_2 | {"model.name": name, "schedule": {"warmup": 0}}), torch.randn(2, 3, 16, 16)
    assert bench.change()["dino_mask.token"].any()
    stock = timm.create_model(name, num_classes=0, img_size=16, **TINY_DINO["model.args"]).eval()
    assert not stock.load_state_dict(bench.network.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(bench.network.eval()(images), stock(images))


@pytest.mark.parametrize(
    ("settings", "group"),
    [
        ({"train.batch_size": 64}, 16),
        ({"train.batch_size": 20}, 10),
        ({"train.batch_size": 17}, 17),
        ({"train.batch_size": 64, "train.norm_batch": 32}, 32),
        ({"train.batch_size": 64, "dino.head.batch_norm": True}, 64),
        ({"train.batch_size": 64, "dino.version": 1}, 64),
    ],
)
def test_koleos_group_is_small_enough_for_a_micro_batch(settings, group):
    recipe = assemble(load_recipe("synthetic", TINY_DINO | {"dino.version": 2} | settings)).recipe
    assert recipe.train.norm_batch == group


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.name": "cnn_mini", "model.args": {}}, "cnn_mini is not a plain timm VisionTransformer.*version=1"),
        ({"model.args.patch_drop_rate": 0.5}, "Leave out model.args.patch_drop_rate"),
        ({"train.norm_batch": 1}, "KoLeo compares the samples of a group"),
        ({"execution.micro_batch": 2}, "Use execution.micro_batch=4, or train.norm_batch=2"),
        ({"dino.version": 1, "dino.koleo_weight": 0.2}, "dino.koleo_weight has no effect.*dino.version=2"),
        ({"dino.version": 3}, "dino.version"),
        ({"dino.mask_ratio": [0.5, 0.1]}, "smaller number first"),
    ],
)
def test_bad_input_is_refused_with_the_fix(settings, message):
    with pytest.raises(BadInputError, match=message):
        parfocal.train("synthetic", VERSION_2 | settings, output="run")
    assert not Path("run").exists()


def assert_aligned(results):
    for name, result in results.items():
        assert (result.aligned, result.updates, result.not_exercised) == (True, 2, []), (name, result.worst)
        assert result.worst_by_kind.keys() >= {"gradient", "update", "teacher", "state"}


def test_micro_batches_are_aligned_and_without_koleo_have_any_size():
    cases = {"groups": {"execution.micro_batch": 4}, "no KoLeo": {"execution.micro_batch": 3, "dino.koleo_weight": 0}}
    assert_aligned(on_ranks(1, {name: Align(VERSION_2 | keys) for name, keys in cases.items()}))


LAYOUTS = {
    1: {
        "recomputed": {"micro_batch": 4, "recompute": True},
        "bf16": {"precision": "bf16", "micro_batch": 4},
        "fp16": {"precision": "fp16", "loss_scale": 128, "micro_batch": 4},
    },
    2: {
        "replicas": {},
        "shards": {"shard": True, "micro_batch": 4, "recompute": True},
        "stages": {"pipeline": 2, "micro_batch": 4},
        "a stage for the last layer": {"pipeline": ["dino_head.last_layer"]},
    },
    4: {"stages and shards": {"pipeline": 2, "shard": True, "micro_batch": 4}},
}


@pytest.mark.parametrize("processes", LAYOUTS)
@pytest.mark.slow
def test_all_three_terms_are_aligned_on_every_layout(processes):
    recipes = {"plain": {"train.batch_size": 16}, "BatchNorm": {"train.batch_size": 16, "dino.head.batch_norm": True}}
    cases = {
        f"{name}, {layout}": Align(VERSION_2 | recipe | {"execution": keys | {"device": "cpu"}})
        for name, recipe in recipes.items()
        for layout, keys in LAYOUTS[processes].items()
        if name == "plain" or "precision" not in keys
    }
    assert_aligned(on_ranks(processes, cases))


@pytest.mark.parametrize(
    ("processes", "layouts"),
    [(2, [{}, {"shard": True}, {"fast_paths": False}]), (4, [{}, {"pipeline": 2}, {"precision": "bf16"}])],
)
@pytest.mark.slow
def test_koleo_finds_neighbours_on_other_replicas(processes, layouts):
    settings = VERSION_2 | {"train.norm_batch": 8, "dino.koleo_weight": 1.0}
    cases = {str(keys): Align(settings | {"execution": keys | {"device": "cpu"}}) for keys in layouts}
    assert_aligned(on_ranks(processes, cases))
