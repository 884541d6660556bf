"""What users might name as `support.user_code:...`."""

import os
import time
from pathlib import Path

import torch
from PIL import ImageOps
from torch import nn

import parfocal


def small_network(num_classes, width=8):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, num_classes),
    )


def wrong_width(num_classes):
    return small_network(num_classes + 1)


class SharedDropout(nn.Module):
    """Calls one dropout twice, and has a layer that it never calls."""

    def __init__(self, num_classes):
        super().__init__()
        self.first, self.second, self.spare = nn.Linear(3, 32), nn.Linear(32, 32), nn.Linear(2, 2)
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(32, num_classes)

    def forward(self, images):
        return self.head(self.drop(self.second(self.drop(self.first(images.mean((2, 3)))))))


class NoisyWeights(nn.Module):
    """Draws once for the whole batch, which no sample's key can cover."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3, num_classes)

    def forward(self, images):
        features = images.mean((2, 3))
        return self.head(features + torch.randn(1, 3) if self.training else features)


class Logarithm(nn.Module):
    def forward(self, features):
        return features.log() if self.training else features


def takes_log_of_negatives(num_classes):
    return nn.Sequential(*small_network(8), Logarithm(), nn.Linear(8, num_classes))


def invert():
    return ImageOps.invert


def shrink():
    return lambda picture: picture.resize((2, 2))


def pause_at(gate, after):
    """Holds a run back in mid-epoch while the file `gate` exists, so that a signal cannot come too late."""
    seen = []

    def transform(picture):
        seen.append(None)
        if len(seen) > after and Path(gate).exists():
            time.sleep(0.02)
        return picture

    return transform


def crash_worker():
    return lambda picture: os._exit(3)


def squared_error(logits, targets, scale=1.0):
    return scale * (logits - targets).square().sum(1)


def mean_loss(logits, targets):
    return (logits - targets).square().mean()


class Chaotic(nn.Module):
    """Amplifies the rounding of its first layer, which differs with the number of rows."""

    def __init__(self, num_classes):
        super().__init__()
        self.first, self.head = nn.Linear(3 * 16 * 16, 16), nn.Linear(16, num_classes)

    def forward(self, images):
        return self.head(torch.sin(3e4 * self.first(images.flatten(1))))


class Untraceable(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.first, self.head = nn.Linear(3, 4), nn.Linear(4, num_classes)

    def forward(self, images):
        features = self.first(images.mean((2, 3)))
        return self.head(features if features.sum() > 0 else -features)


def fail_on_rank(rank, after):
    seen = []

    def transform(picture):
        seen.append(None)
        if len(seen) > after and torch.distributed.is_initialized() and torch.distributed.get_rank() == rank:
            raise ValueError("this rank's disk is on fire")
        return picture

    return transform


def note_process(folder):
    """Leaves the id of each training process in a file named after its rank."""
    if torch.distributed.is_initialized():
        Path(folder, f"rank-{torch.distributed.get_rank()}").write_text(str(os.getpid()))
    return lambda picture: picture


class Viewing(nn.Module):
    """Flattens as PyTorch's tutorials long did, which fails on channels-last tensors."""

    def __init__(self, num_classes, in_chans):
        super().__init__()
        self.conv, self.head = nn.Conv2d(in_chans, 4, 4, stride=4), nn.Linear(64, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(-1, 64))


def strided_pointwise(num_classes):
    return nn.Sequential(
        nn.Conv2d(3, 64, 1, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)
    )


class Branching(nn.Module):
    def forward(self, features):
        return features if features.sum() > 0 else -features


def branches_on_values(num_classes):
    return nn.Sequential(small_network(8), nn.Sequential(Branching()), nn.Linear(8, num_classes))


def three_convolutions(num_classes):
    convolutions = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes))


def flat_features():
    return small_network(2)[:-1]


class SlowToPrepare(parfocal.WrappedTask):
    """Fits its head for as long as the file `gate` is there."""

    def prepare(self, runner_for):
        Path("fitting").touch()
        while Path("gate").exists():
            time.sleep(0.02)
        return super().prepare(runner_for)


class TooLargeOnRankOne(parfocal.WrappedTask):
    def inputs(self, batch, rows):
        if len(rows) > 2 and batch.step >= 3 and os.environ.get("RANK") == "1":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().inputs(batch, rows)
