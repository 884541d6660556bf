"""The simplest `execution` that fits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from parfocal.core.errors import BadInputError
from parfocal.layout.arrangement import USABLE_SHARE, Layout, Machine, arrange, micro_batch_sizes
from parfocal.planner.footprint import Footprint, measure_footprint, splits_norms
from parfocal.planner.memory import Prediction, predict
from parfocal.training.setup.assembly import Assembly

_STAGE_COUNTS = (2, 3, 4, 6, 8, 12, 16)
_CENTER_STORAGES = ({"precision": "fp32"}, {"precision": "bf16"}, {"host": True})


@dataclass(frozen=True)
class Proposal:
    execution: dict[str, Any]
    prediction: Prediction


@dataclass
class Planner:
    assembly: Assembly
    machine: Machine
    _footprints: dict[tuple[tuple[str, ...], bool], Footprint] = field(default_factory=dict)

    def arranged(self, **keys: Any) -> Layout:
        assembly = self.assembly
        recipe = assembly.recipe.changed(execution=keys)
        return arrange(
            recipe.execution, recipe.train, assembly.task, assembly.profile, self.machine, assembly.optimization
        )

    def predict(self, layout: Layout) -> Prediction:
        key = layout.recomputed, splits_norms(self.assembly.task, layout)
        if key not in self._footprints:
            self._footprints[key] = measure_footprint(self.assembly.task, self.assembly.profile, layout)
        return predict(self.assembly, layout, self._footprints[key])

    def fits(self, prediction: Prediction) -> bool:
        return prediction.peak_memory <= USABLE_SHARE * (self.machine.memory or 0)

    def propose(self) -> Proposal:
        """The first that fits, with its largest micro-batch; or, if none does, the one that needs least."""
        tried, refusals = [], []
        for keys in self._candidates():
            try:
                layout = self.arranged(micro_batch="auto", **keys)
            except BadInputError as error:
                refusals.append(error)
                continue
            for size in self._sizes(layout):
                execution = keys | {"precision": self.machine.precision, "micro_batch": size}
                tried.append(Proposal(execution, self.predict(replace(layout, micro_batch=size))))
                if self.fits(tried[-1].prediction):
                    return tried[-1]
        if not tried:
            raise refusals[0]
        return min(tried, key=lambda proposal: proposal.prediction.peak_memory)

    def _candidates(self) -> Iterator[dict[str, Any]]:
        """From the simplest and fastest. Sharding inside a host costs less time than recomputing does."""
        machine = self.machine
        spans_hosts = machine.processes > machine.host_processes > 1
        shardings = [False, *(["host"] if spans_hosts else []), *([True] if machine.processes > 1 else [])]
        stage_counts = [1, *(count for count in _STAGE_COUNTS if machine.processes % count == 0)]
        storages: list[dict[str, Any]] = [{}]
        if self.assembly.task.centers is not None:
            storages = [{"centers": keys} for keys in _CENTER_STORAGES]
        for storage, stages in product(storages, stage_counts):
            for recompute in (False, True):
                for shard in shardings if machine.processes > stages else [False]:
                    yield {"shard": shard, "recompute": recompute, "pipeline": [] if stages == 1 else stages} | storage

    def _sizes(self, layout: Layout) -> list[int]:
        """Largest first, and one for each number of passes. A pipeline needs several passes to keep its stages busy."""
        evenest = {-(-layout.share // size): size for size in reversed(micro_batch_sizes(layout))}
        enough = [size for passes, size in evenest.items() if layout.stages == 1 or passes >= 4 * layout.stages]
        return enough or [min(evenest.values())]
