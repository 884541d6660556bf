"""What one step would ask of an accelerator, beside a plain loop. It runs on the meta device, so it needs no GPU.

    python benchmarks/operators.py [--only resnet18] [--show]

An operator counts if it computes on the device; views and allocations do not. Its bytes are those of its arguments and
results. Both sides start from a batch of bytes, normalise it, and end with fused AdamW, in fp32.
"""

import argparse
import copy
import sys
from collections import Counter
from unittest import mock

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parfocal.config.loader import load_recipe
from parfocal.core.contracts import Batch
from parfocal.core.messages import quiet
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.executor import Executor
from parfocal.layout.arrangement import Machine, arrange
from parfocal.training.setup.assembly import assemble

MOST_OPERATORS, MOST_BYTES = 1.15, 1.05
META, MEMORY = torch.device("meta"), 80 * 10**9
VIT_B = {"model.name": "vit_base_patch16_224", "train.batch_size": 128}
WORK = {
    "resnet18": {"model.name": "resnet18", "train.batch_size": 64},
    "resnet50": {"model.name": "resnet50", "train.batch_size": 256},
    "resnet50, groups of 32": {"model.name": "resnet50", "train.batch_size": 256, "train.norm_batch": 32},
    "mobilenetv3": {"model.name": "mobilenetv3_large_100", "train.batch_size": 256},
    "vit-b, stochastic depth": VIT_B | {"model.args": {"drop_path_rate": 0.1}},
    "vit-b, dropout": VIT_B | {"model.args": {"proj_drop_rate": 0.1}},
    "dino": {"task": "dino", "model.name": "vit_small_patch16_224", "train.batch_size": 64},
}
WITHOUT_TARGET = ("vit-b, dropout", "resnet50, groups of 32")
_FREE = ("empty", "new_empty", "_unsafe_view", "record_stream")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        tensors = [one for one in tree_leaves((args, kwargs, result)) if torch.is_tensor(one) and one.is_meta]
        if tensors and not (func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(_FREE)):
            self.operators[name] += 1
            self.bytes[name] += sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)
        return result


def counted(step):
    """The second step, as the first makes the optimizer's state."""
    step(0)
    with Counting() as counting:
        step(1)
    return counting


def plain_step(network, recipe, batch):
    network.to(META, memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], fused=True)
    mean, std = torch.ones(2, 3, 1, 1, device=META)
    teacher, center = copy.deepcopy(network).requires_grad_(False), None
    for block in getattr(teacher, "blocks", ()):
        block.eval()

    def normalised(views):
        return (torch.cat(views) if views[1:] else views[0]).float().sub_(mean).div_(std)

    def dino_loss(views):
        """As the paper gives it, with one call for the views of each size."""
        nonlocal center
        large = normalised(views[:2])
        taught, outputs = teacher(large), torch.cat([network(large), network(normalised(views[2:]))])
        center = taught.mean(0) if center is None else center
        targets = ((taught - center) / 0.04).softmax(1).chunk(2)
        center = center.lerp(taught.mean(0), 0.1)
        own = (outputs / 0.1).log_softmax(1).chunk(len(views))
        terms = [
            -(target * one).sum(1).mean() for i, target in enumerate(targets) for j, one in enumerate(own) if i != j
        ]
        return sum(terms) / len(terms)

    def step(_):
        on_device = batch.to(META)
        if recipe.task == "dino":
            dino_loss(on_device.images).backward()
        else:
            logits = network(normalised(on_device.images))
            functional.cross_entropy(logits, on_device.labels, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        if recipe.task == "dino":
            with torch.no_grad():
                torch._foreach_lerp_(list(teacher.parameters()), list(network.parameters()), 0.004)

    return step


def as_on_a_gpu():
    """PyTorch has fused kernels for these on CUDA, and does not pick them for the meta device."""

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, **_):
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True, dropout_p)[0]

    def dropout(values, chance, is_training):
        return torch.native_dropout(values, chance, True)[0] if chance and is_training else values

    mock.patch("torch.optim.adam._device_dtype_check_for_fused").start()
    mock.patch("torch.nn.functional.scaled_dot_product_attention", attention).start()
    mock.patch("torch._VF.dropout", dropout, create=True).start()


def both_sides(settings):
    assembly = assemble(load_recipe("synthetic", {"model.pretrained": False, "data.size": 224} | settings))
    recipe, task = assembly.recipe, assembly.task
    labels = torch.zeros(recipe.train.batch, dtype=torch.int64)
    views = [
        torch.empty(len(labels), *example.shape[1:], dtype=torch.uint8, memory_format=torch.channels_last)
        for one, example in zip(task.passes, task.example_inputs(1), strict=True)
        for _ in range(one.views * one.is_trained)
    ]
    network, machine = copy.deepcopy(task.network), Machine(1, 1, "fp32", MEMORY)
    mesh = Mesh(ProcessGroup(META), arrange(recipe.execution, recipe.train, task, assembly.profile, machine))
    executor = Executor(task, assembly.profile, assembly.optimization, mesh, 0)
    executor.optimizer_step.is_fused = True
    as_on_a_gpu()
    try:
        ours = counted(lambda step: executor.step(Batch(tuple(views), labels, labels, 10**4 + step)))
        return ours, counted(plain_step(network, recipe, Batch(tuple(views), labels, labels)))
    finally:
        mock.patch.stopall()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--show", action="store_true", help="Say which operators make the difference.")
    options, missed = parser.parse_args(), []
    print("| Work | Batch | Operators: Parfocal, plain | Ratio | GB moved | Ratio |\n|---|---|---|---|---|---|")
    for name in options.only:
        ours, plain = both_sides(WORK[name])
        operators, moved = (
            (a.total(), b.total()) for a, b in ((ours.operators, plain.operators), (ours.bytes, plain.bytes))
        )
        ratios = operators[0] / operators[1], moved[0] / moved[1]
        print(
            f"| {name} | {WORK[name]['train.batch_size']} | {operators[0]:,}, {operators[1]:,} | {ratios[0]:.2f} "
            f"| {moved[0] / 1e9:.1f}, {moved[1] / 1e9:.1f} | {ratios[1]:.2f} |",
            flush=True,
        )
        if options.show:
            print(f"More: {dict(ours.operators - plain.operators)}\nFewer: {dict(plain.operators - ours.operators)}")
        missed += [name] * (name not in WITHOUT_TARGET) * (ratios[0] > MOST_OPERATORS or ratios[1] > MOST_BYTES)
    sys.exit(f"Over {MOST_OPERATORS} × the operators or {MOST_BYTES} × the bytes: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    with quiet():
        main()
