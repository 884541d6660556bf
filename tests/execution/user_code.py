"""Tasks and optimizers that users might name as `execution.user_code:...`."""

from dataclasses import replace

import torch
from torch import nn

from parfocal import WrappedTask
from parfocal.core.contracts import EmaModel, Loss, Pass

PATCHES, WIDTH = 4, 6


class MaskedNetwork(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.mask_token = nn.Conv2d(3, WIDTH, 8, stride=8), nn.Parameter(torch.randn(WIDTH))
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.decoder, self.spare = nn.Linear(WIDTH, classes), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, images, mask=None, gate=None):
        tokens = self.embed(images).flatten(2).transpose(1, 2)
        if mask is not None:
            tokens = torch.where(mask[..., None], self.mask_token, tokens)
        tokens = self.second(self.first(tokens).tanh() + tokens.mean(1, keepdim=True))
        if mask is not None:  # so that both cross the cut, and the float takes no gradient
            tokens = tokens + mask[..., None] * (gate > 0.5)[..., None]
        return {"cls": self.head(tokens.mean(1)), "patches": self.decoder(tokens), "unread": self.spare(tokens)}


def masks(step, rows):
    """Rows 0 to 3 have no masked patch, and in step 1 none has."""
    places = torch.arange(rows.start, rows.stop)[:, None]
    return (torch.arange(PATCHES) < places % 3 + 1) & (places >= 4) & (step != 1)


class MaskedImages(WrappedTask):
    """A teacher sees the images alone, and the student must give its patches where they are masked."""

    def __init__(self, inner):
        super().__init__(inner)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.network = MaskedNetwork(inner.network.num_classes)
        self.passes, self.ema_models = (Pass("teacher"), Pass()), {"teacher": EmaModel(lambda step: 1.0)}

    def example_inputs(self, samples):
        return self._with_masks(*self.inner.example_inputs(samples), masks(0, range(samples)))

    def inputs(self, batch, rows):
        return self._with_masks(*self.inner.inputs(batch, rows), masks(batch.step, rows))

    def _with_masks(self, images, mask):
        mask = mask.to(images.device)
        return images, {"images": images, "mask": mask, "gate": torch.ones_like(mask, dtype=torch.float32)}

    def loss(self, outputs, batch, rows):
        teacher, student = outputs
        plain, mask = self.inner.loss([student["cls"]], batch, rows), masks(batch.step, rows)
        apart = (student["patches"] - teacher["patches"]).square().sum(2) + student["cls"].logsumexp(1, keepdim=True)
        return replace(plain, total=(apart * mask.to(apart.device)).sum(), count=mask.sum().to(apart.device))


class CountsThrice(WrappedTask):
    def loss(self, outputs, batch, rows):
        return replace(self.inner.loss(outputs, batch, rows), count=3 * len(rows))


class SkipsFirstRows(WrappedTask):
    def loss(self, outputs, batch, rows):
        plain = self.inner.loss(outputs, batch, rows)
        return replace(plain, count=len(rows)) if rows.start else Loss(torch.zeros(()), plain.statistics, count=0)


class CountsSometimes(WrappedTask):
    def loss(self, outputs, batch, rows):
        return replace(self.inner.loss(outputs, batch, rows), count=rows.start or None)


class Auxiliary(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3, num_classes)

    def forward(self, images):
        logits = self.head(images.mean((2, 3)))
        return {"out": logits, "aux": logits} if self.training else logits


class Hoarder(torch.optim.Optimizer):
    """Works value by value, and keeps every kind of state in every place."""

    def __init__(self, groups, lr=0.02, momentum=0.5):
        super().__init__(
            groups, {"lr": lr, "momentum": momentum, "turns": 0, "lowest": float("inf"), "most": float("inf")}
        )

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", torch.tensor(0)) + 1
        for group in self.param_groups:
            group["turns"] += 1
            group["lowest"] = min(group["lowest"], group["most"], 1 / 3 + group["turns"])
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                blank = {
                    "step": 0,
                    "past": [],
                    "big": torch.tensor(2**40 + 1),
                    "mean": torch.zeros_like(weight).double(),
                }
                state = self.state[weight] = blank | self.state[weight]
                state["step"] += 1
                state["past"] = [*state["past"][-1:], weight.grad.view(-1).clone().view_as(weight)]
                state["mean"].lerp_(sum(state["past"]).double(), group["momentum"])
                pace = group["lowest"] * (state["big"] % 2) / (state["step"] + group["turns"] + self.state["calls"])
                weight -= group["lr"] * (pace * state["mean"] + group["weight_decay"] * weight)


class Forgetful(torch.optim.SGD):
    turns = 0

    def step(self):
        self.turns += 1
        return super().step() if self.turns % 2 else None


class SlowToAdapt(torch.optim.SGD):
    """Sums over all gradients from the start, and heeds the sum only after a warm-up."""

    def step(self):
        for group in self.param_groups:
            group["turns"] = group.get("turns", 0) + 1
            group["seen"] = group.get("seen", 0) + sum(float(weight.grad.abs().sum()) for weight in group["params"])
            if group["turns"] > 100:
                group["lr"] /= group["seen"]
        super().step()


def without_a_rate(groups):
    return torch.optim.SGD(groups)


def merging(groups, lr=0.1):
    return torch.optim.SGD([weight for group in groups for weight in group["params"]], lr)


def with_its_own_rate(groups, lr=0.1):
    return torch.optim.SGD([group | {"lr": 0.123} for group in groups])


def matrices_only(groups, lr=0.1):
    return torch.optim.SGD([group | {"params": [w for w in group["params"] if w.ndim == 2]} for group in groups])
