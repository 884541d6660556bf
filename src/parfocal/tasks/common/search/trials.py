"""Trying the candidates, cheapest first, for as long as a dearer one could still win."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parfocal.config.sections.augment import Augment
from parfocal.config.sections.execution import Execution
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.dataset import Floats
from parfocal.data.splits.sampling import rank_within_class
from parfocal.data.splits.sets import Splits
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.kernels.inference import speed_up
from parfocal.models import portfolio
from parfocal.models.building import build_network
from parfocal.models.metadata import ModelMetadata
from parfocal.tasks.common.search import comparison
from parfocal.tasks.common.search.candidates import Candidate, asks_for_steps, whole_images
from parfocal.tasks.common.search.limits import exceeded_limit
from parfocal.training.runs.search_record import SearchRecord, Tried
from parfocal.training.setup.crop_and_flip import starting_features
from parfocal.training.setup.known_features import KnownFeatures
from parfocal.training.setup.linear_probe import Probe, Sample
from parfocal.training.setup.request import BuildRequest

MOST_FOR_FROZEN = 5000
"""A head is fitted on no more, so only fine-tuning can learn from the rest."""
_FIRST_LOOK, _FEWEST_FOR_FIRST_LOOK = 0.4, 200
_SHARE_OF_TIME = 0.7
"""Of what is left of a budget. The rest is for decoding, writing and the report."""
_PASSES_TO_TUNE = 3 * 3.5
"""Three epochs are the least that is worth it, and a step costs three or four forward passes."""

Describe = Callable[[BuildRequest[Any]], ModelMetadata]


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    row: Tried
    is_tuned: bool
    seconds: float
    """For one image, under a budget."""
    known: KnownFeatures
    errors: Floats


@dataclass
class Trials:
    request: BuildRequest[Any]
    splits: Splits
    sample: Sample
    probe: Probe
    describe: Describe
    image_side: float
    done: list[Trial] = field(default_factory=list)
    """Cheapest first."""
    rows: list[Tried] = field(default_factory=list)
    missing: list[BadInputError] = field(default_factory=list)

    def run(self) -> tuple[Trial, SearchRecord]:
        has_budget = self.request.deadline is not None
        for backbone in portfolio.PORTFOLIO:
            if has_budget or not backbone.needs_budget:
                self._start(backbone)
        for backbone in portfolio.FALLBACKS:
            if not self.done:
                self._start(backbone)
        for first in list(self.done):
            if self._has_sizes() and (has_budget or not first.candidate.backbone.is_heavy):
                self._enlarge(first)
        if not self.done:
            raise self._refusal()
        for error in self.missing[:1]:
            log.warning(f"The choice is made without some networks, and may differ from one made online. {error}")
        expected, chosen = [self._expected(one.errors, one.is_tuned) for one in self.done], self._leader()
        luck = comparison.luck(expected, [one.errors for one in self.done], self.sample.folds(self._seed))
        # Only the sampled images had a part in the choice.
        luck = 1 + (luck - 1) * len(self.sample.images) / len(self.splits.train)
        chosen.row.remark = "chosen, to be trained further" if chosen.is_tuned else "chosen, with no further training"
        return chosen, SearchRecord(metric=self.probe.metric, tried=self.rows, luck=luck)

    @property
    def _seed(self) -> int:
        return int(self.request.recipe.seed)

    def _start(self, backbone: portfolio.Backbone) -> None:
        """At its first size that is allowed."""
        for side in backbone.first_sizes(self.image_side)[: None if self._has_sizes() else 1]:
            if self._is_decided() or self._try(Candidate(backbone, side)) is not False:
                return

    def _enlarge(self, last: Trial) -> None:
        """For as long as a larger image helps this backbone."""
        backbone = last.candidate.backbone
        for side in backbone.larger_sizes(self.image_side) if last.candidate.side == backbone.size else ():
            if self._is_decided() or not self._try(candidate := Candidate(backbone, side)):
                return
            larger = next((one for one in self.done if one.candidate == candidate), None)
            if larger is None or not comparison.beats(larger.errors, last.errors):
                return
            last = larger

    def _try(self, candidate: Candidate) -> bool | None:
        """Whether it is allowed. None if its weights cannot be had."""
        request = whole_images(candidate.request(self.request))
        self.rows.append(row := Tried(network=candidate.backbone.network, size=request.preprocessing.size))
        row.remark, seconds = self._obstacle(candidate, request)
        if row.remark:
            return False
        try:
            assert request.pretrained is not None
            request.pretrained.fetch()
        except BadInputError as error:
            self.missing.append(error)
            row.remark = "its weights are missing"
            return None
        network, is_tuned = starting_features(request, 0), self._is_tuned(candidate, seconds)
        features = torch.empty(0)
        for seen in self._looks(request, network):
            places, features = seen
            errors, row.score = self.probe(part := self.sample.subset(places.numpy()), features, self._seed)
            row.images = len(places)
            if len(places) < len(self.sample.images):
                theirs = self.probe(part, (leader := self._leader()).known.features[places].double(), self._seed)[0]
                if comparison.clearly_loses(self._expected(errors, is_tuned), self._expected(theirs, leader.is_tuned)):
                    row.remark = "stopped early"
                    return True
        known = KnownFeatures(request.preprocessing, self.sample.images.rows, features.float())
        self.done.append(Trial(candidate, row, is_tuned, seconds, known, errors))
        backbones = (*portfolio.FALLBACKS, *portfolio.PORTFOLIO)
        self.done.sort(key=lambda one: (backbones.index(one.candidate.backbone), one.candidate.side))
        return True

    def _looks(self, request: BuildRequest[Any], network: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """Places in the sample with their features: for a challenger first some, then all."""
        plain = Augmentation(Augment(crop="center", flip=0), request.preprocessing, request.recipe.data.scaled_decode)
        title = f"trying {request.recipe.model.name} at {request.preprocessing.size[1]}"
        if not self.done:
            self.sample, outputs = self.sample.outputs(network, plain, request, title)
            if not len(outputs):
                raise BadInputError(f"No image of {self.splits.train.origin} can be read. `parfocal check` says why.")
            yield torch.arange(len(self.sample.images)), outputs[0]
            return
        labels = self.sample.images.labels
        is_first = rank_within_class(labels, self._seed, "first look") < _FIRST_LOOK * np.bincount(labels)[labels]
        is_first |= len(labels) < _FEWEST_FOR_FIRST_LOOK
        places, features = torch.empty(0, dtype=torch.int64), torch.empty(0)
        for part in filter(len, map(np.flatnonzero, (is_first, ~is_first))):
            readable, outputs = self.sample.subset(part).outputs(network, plain, request, title)
            if len(readable.images) < len(part):
                raise BadInputError(
                    f"Images of {self.splits.train.origin} have become unreadable while they were read."
                )
            places, order = torch.cat([places, torch.from_numpy(part)]).sort()
            yield places, (features := torch.cat([features, outputs[0]])[order])

    def _obstacle(self, candidate: Candidate, request: BuildRequest[Any]) -> tuple[str, float]:
        """Why it is not allowed, and under a budget its time for an image. Neither needs its weights."""
        model, deadline, seconds = request.recipe.model, request.deadline, 0.0
        if not (model.max_latency or model.max_size or deadline):
            return "", seconds
        assert request.process_group is not None
        metadata = self.describe(request)
        with request.initialising():
            network = build_network(model.name, model.args, len(metadata.head_names), request.preprocessing.shape)
        if (model.max_latency or model.max_size) and (exceeded := exceeded_limit(model, network, metadata)):
            return exceeded, seconds
        if deadline is not None:
            seconds = _seconds_per_image(
                network, request.preprocessing.shape, request.recipe.execution, request.process_group.device
            )
            is_last_resort = candidate.backbone in portfolio.FALLBACKS and candidate.side <= min(
                candidate.backbone.smaller, default=math.inf
            )
            if self._spare_passes(seconds) < 0 and not is_last_resort and (self.done or self._has_sizes()):
                return "too slow for train.budget", seconds
        return "", seconds

    def _has_sizes(self) -> bool:
        return bool(self.request.as_asked.data.size == "auto")

    def _spare_passes(self, seconds: float) -> float:
        """The images that it could still see within the budget, after its trial, its head and the scoring."""
        assert self.request.deadline is not None
        assert self.request.process_group is not None
        splits, processes, tried = self.splits, self.request.process_group.size, len(self.sample.images)
        later = min(len(splits.train), MOST_FOR_FROZEN) - tried + 3 * sum(map(len, splits.val.values()))
        passes = _SHARE_OF_TIME * (self.request.deadline - time.time()) / seconds
        return (passes - tried - len(splits.test or ())) * processes - later

    def _is_tuned(self, candidate: Candidate, seconds: float) -> bool:
        asked = self.request.as_asked
        images = len(self.splits.train)
        if self.request.deadline is not None:
            return self._spare_passes(seconds) > _PASSES_TO_TUNE * min(images, MOST_FOR_FROZEN)
        if asked.train.steps == 0 or asked.model.freeze:
            return False
        return not candidate.backbone.is_heavy or images > MOST_FOR_FROZEN or asks_for_steps(asked)

    def _expected(self, errors: Floats, is_tuned: bool) -> Floats:
        return errors * (comparison.left_by_fine_tuning(len(self.splits.train)) if is_tuned else 1)

    def _leader(self) -> Trial:
        return self.done[comparison.winner([self._expected(one.errors, one.is_tuned) for one in self.done])]

    def _is_decided(self) -> bool:
        """Whether even a network without errors could not show itself to be better."""
        if not self.done:
            return False
        leader = self._leader()
        return not comparison.beats(np.zeros_like(leader.errors), self._expected(leader.errors, leader.is_tuned))

    def _refusal(self) -> BadInputError:
        lines = "".join(f"\n  {row.network} at {row.size[0]}×{row.size[1]}: {row.remark}" for row in self.rows)
        remedy = (
            f"\n{self.missing[0]}" if self.missing else "\nRaise the limit, or name a smaller network in model.name."
        )
        return BadInputError(f"model.name=auto has no network to choose:{lines}{remedy}")


@torch.no_grad()
def _seconds_per_image(
    network: nn.Module, shape: tuple[int, int, int], settings: Execution, device: torch.device
) -> float:
    speed_up(network.eval().to(device), shape, settings, device, is_constant=True)
    images = torch.randn(4 if device.type == "cpu" else 64, *shape, generator=torch.Generator()).to(device)
    for _ in range(2):
        start = time.perf_counter()
        network(images).cpu()
    return (time.perf_counter() - start) / len(images)
