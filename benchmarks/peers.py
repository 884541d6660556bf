"""The other side of the benchmarks: timm as its training script sets it up, and lightly's DINO.

Each function runs in a process of its own. `tuned` adds channels-last tensors and a fused optimizer.
"""

import copy
import itertools
import time

import timm
import timm.data
import timm.loss
import timm.optim
import timm.scheduler
import torch
from measuring import device, timed_steps
from torch.nn import functional

MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


def layout_of(tuned):
    return torch.channels_last if tuned else torch.preserve_format


def sized(name, side):
    return {"img_size": side} if name.startswith("vit") else {}


def timm_loader(folder, size, batch_size, **settings):
    usual = {"is_training": True, "color_jitter": 0.4, "interpolation": "bicubic", "num_workers": 4, "device": device()}
    return timm.data.create_loader(
        timm.data.create_dataset("", folder), (3, size, size), batch_size, **usual | settings
    )


def timm_trainer(name, classes, tuned, pretrained=False, bf16=False, **settings):
    if name == "cnn_mini":
        import parfocal.models.architectures.cnn_mini  # noqa: F401 (it registers itself with timm)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    network = timm.create_model(name, pretrained, num_classes=classes, **sized(name, 224))
    network.to(device(), memory_format=layout_of(tuned))
    settings = {"opt": "sgd", "lr": 0.01, "weight_decay": 2e-5} | settings | ({"fused": True} if tuned else {})
    optimizer, loss = timm.optim.create_optimizer_v2(network, **settings), timm.loss.LabelSmoothingCrossEntropy(0.1)

    def update(batch):
        optimizer.zero_grad()
        with torch.autocast(device().type, torch.bfloat16, enabled=bf16):
            total = loss(network(batch[0].to(memory_format=layout_of(tuned))), batch[1])
        total.backward()
        optimizer.step()

    return network, optimizer, update


def timm_steps(name, folder, batch_size, updates, tuned, bf16=False):
    loader = timm_loader(folder, 224, batch_size)
    *_, update = timm_trainer(name, len(loader.dataset.reader.class_to_idx), tuned, bf16=bf16)
    return timed_steps(update, itertools.chain.from_iterable(itertools.repeat(loader)), updates, batch_size)


def timm_first_step(folder, batch_size):
    loader = timm_loader(folder, 224, batch_size, num_workers=0, persistent_workers=False)
    timm_trainer("resnet18", len(loader.dataset.reader.class_to_idx), False)[2](next(iter(loader)))
    return time.time()


@torch.inference_mode()
def timm_features(name, folder, side, count, tuned):
    network = timm.create_model(name, num_classes=0, **sized(name, side)).eval()
    network.to(device(), memory_format=layout_of(tuned))
    loader = timm_loader(
        folder, side, 32, is_training=False, crop_pct=1.0, crop_mode="squash", num_workers=0, persistent_workers=False
    )
    return timed_steps(lambda batch: network(batch[0].to(memory_format=layout_of(tuned))), loader, count // 32, 32)


def timm_epochs(name, folder, size, batch_size, epochs, tuned, augment, trainer):
    """A whole run, with an evaluation after each epoch. Gives the seconds of each epoch, and the last top-1."""
    train = timm_loader(f"{folder}/train", size, batch_size, **augment)
    network, optimizer, update = timm_trainer(name, len(train.dataset.reader.class_to_idx), tuned, **trainer)
    fraction = network.pretrained_cfg["crop_pct"]
    val = timm_loader(f"{folder}/val", size, batch_size, is_training=False, crop_pct=fraction)
    scheduler, seconds = timm.scheduler.create_scheduler_v2(optimizer, num_epochs=epochs)[0], []
    for epoch in range(epochs):
        start = time.perf_counter()
        network.train()
        for batch in train:
            update(batch)
        network.eval()
        with torch.inference_mode():
            right = sum((network(x.to(memory_format=layout_of(tuned))).argmax(1) == y).sum().item() for x, y in val)
        scheduler.step(epoch + 1)
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds, "top1": right / len(val.dataset)}


def timm_loading(folder, batch_size, batches):
    """Decode, crop and flip to a batch of bytes, in this process."""
    loader = timm_loader(folder, 224, batch_size, color_jitter=0, num_workers=0, persistent_workers=False).loader
    return timed_steps(lambda _: None, itertools.chain.from_iterable(itertools.repeat(loader)), batches, batch_size)


def lightly_loader(folder, batch_size, workers, normalize):
    from lightly.transforms import DINOTransform
    from torchvision.datasets import ImageFolder

    transform = DINOTransform(n_local_views=8, **({} if normalize else {"normalize": None}))
    return torch.utils.data.DataLoader(
        ImageFolder(folder, transform), batch_size, True, num_workers=workers, drop_last=True
    )


def lightly_loading(folder, batch_size, batches):
    return timed_steps(lambda _: None, lightly_loader(folder, batch_size, 0, normalize=False), batches, batch_size)


def lightly_steps(folder, batch_size, updates, tuned):
    """As lightly's DINO example, with a call for each view. Tuned, the views of one size go through together."""
    from lightly.loss import DINOLoss
    from lightly.models.modules import DINOProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum

    backbone = timm.create_model("vit_tiny_patch16_224", num_classes=0, dynamic_img_size=True, drop_path_rate=0.1)
    student = torch.nn.Sequential(backbone, DINOProjectionHead(192, 2048, 256, 65536, freeze_last_layer=0))
    teacher = torch.nn.Sequential(copy.deepcopy(backbone).eval(), DINOProjectionHead(192, 2048, 256, 65536))
    for network in (student, teacher):
        network.to(device(), memory_format=layout_of(tuned))
    deactivate_requires_grad(teacher)
    criterion = DINOLoss(output_dim=65536).to(device())
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=tuned or None)

    def outputs(network, views):
        return network(torch.cat(views)).chunk(len(views)) if tuned else [network(view) for view in views]

    def update(batch):
        views = [view.to(device(), non_blocking=True) for view in batch[0]]
        update_momentum(student, teacher, 0.996)
        targets = outputs(teacher, views[:2])
        criterion(targets, [*outputs(student, views[:2]), *outputs(student, views[2:])], epoch=0).backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed_steps(update, lightly_loader(folder, batch_size, 4, normalize=True), updates, batch_size)


def product_rate():
    """The most GFLOP/s of an fp32 matrix product here, by either of PyTorch's libraries."""
    rows, weight = torch.randn(2, 2048, 2048, device=device())
    as_pixels = rows.view(1, 64, 32, -1).permute(0, 3, 1, 2), weight[..., None, None]
    torch.backends.cudnn.allow_tf32 = False
    ways = [lambda _: rows @ weight, lambda _: functional.conv2d(*as_pixels)]
    return max(timed_steps(way, itertools.repeat(None), 10, 2 * 2048**3 / 1e9) for way in ways for _ in range(3))
