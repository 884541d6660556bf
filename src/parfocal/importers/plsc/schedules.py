"""`LRScheduler` as windows."""

from itertools import pairwise
from typing import Any

from parfocal.importers.ledger import Table
from parfocal.importers.translation import Translation, epochs

Window = dict[str, Any]


def translate_scheduler(scheduler: Table, total_epochs: float, recipe: Translation) -> None:
    kind = scheduler.choice(
        "name",
        {"Step": _Curves.step, "Poly": _Curves.poly, "TimmCosine": _Curves.cosine, "ViTLRScheduler": _Curves.vit},
    )
    curves = _Curves(scheduler, total_epochs)
    recipe["schedule"] = kind(curves)
    recipe["optimizer.lr"] = curves.peak


class _Curves:
    def __init__(self, scheduler: Table, total_epochs: float) -> None:
        self._scheduler, self._unit = (
            scheduler,
            scheduler.choice("decay_unit", {"epoch": "epoch", "step": "step", "": ""}, ""),
        )
        self.peak = scheduler["values"][0] if "values" in scheduler else scheduler["learning_rate"]
        self._per = {"per": "epoch"} if self._unit == "epoch" else {}
        self._total: Any = "100%"
        if not self._unit and scheduler["name"] != "ViTLRScheduler":
            self._total = round(total_epochs)
            scheduler.approximate(
                "decay_unit",
                "Without it, PLSC counts this schedule's epochs as steps, and so does Parfocal. "
                "You probably want decay_unit: epoch.",
            )

    def step(self) -> list[Window]:
        boundaries, values = self._scheduler["boundaries"], self._scheduler["values"]
        if len(values) != len(boundaries) + 1:
            self._scheduler.refuse("values", "it needs one more than there are boundaries.")
        times, ratios = (
            list(map(self._ticks, boundaries)),
            {f"{after / before:.12g}" for before, after in pairwise(values) if before},
        )
        if len(ratios) == 1 and all(values):
            drops = [{"kind": "step", "milestones": times, "gamma": float(*ratios)}]
        else:
            drops = [
                {"kind": "constant", "begin": time, "start_value": value}
                for time, value in zip(times, values[1:], strict=True)
            ]
        return [*drops, *self._warmup()] or [{"kind": "constant"}]

    def poly(self) -> list[Window]:
        warmup = self._warmup()
        return [
            {"kind": "polynomial", "power": 2, "begin": warmup[0]["end"] if warmup else 0, "end": self._total}
            | self._per,
            *warmup,
        ]

    def cosine(self) -> list[Window]:
        """It lags by one tick."""
        scheduler = self._scheduler
        count = scheduler.get("warmup_epoch", 0)
        length = epochs(count) if self._unit else count
        after = epochs(count, -1) if self._unit == "step" else self._ticks(count + 1)
        start = scheduler.get("warmup_start_lr", 0)
        warmup = {
            "kind": "linear",
            "begin": 0,
            "origin": self._ticks(1),
            "end": after,
            "start_value": start,
            "final": 1,
            "hold": False,
        }
        clock = (
            {"span": f"{self._total} - {length}"}
            if scheduler.get("warmup_prefix")
            else {"origin": self._ticks(1), "span": self._total}
        )
        curve = {"kind": "cosine", "begin": after, "final_value": scheduler.get("eta_min", 0)} | clock | self._per
        curve["restarts"] = not self._unit
        return [warmup | self._per, curve] if count else [curve]

    def vit(self) -> list[Window]:
        scheduler, self._per = self._scheduler, {}
        if self._unit == "epoch":
            scheduler.refuse("decay_unit", "this scheduler counts steps.")
        floor = scheduler.get("linear_end", 1e-5)
        curve = scheduler.choice(
            "decay_type", {"cosine": {"kind": "cosine"}, "linear": {"kind": "linear", "final_value": floor}}, "cosine"
        )
        return [{"kind": "linear", "end": scheduler.get("warmup_steps", 0), "start": 0, "final": 1}, curve]

    def _ticks(self, count: float) -> Any:
        return epochs(count) if self._unit == "epoch" else count

    def _warmup(self) -> list[Window]:
        scheduler = self._scheduler
        steps, count = scheduler.get("warmup_steps", 0), scheduler.get("warmup_epochs", 0)
        falls_back = epochs(count) if scheduler["name"] == "Poly" else 0
        end = steps or falls_back if self._unit == "step" else self._ticks(count)
        start, final = scheduler.get("warmup_start_lr", 0), scheduler.get("warmup_end_lr", 0)
        reaches = {"final": 1} if final == self.peak else {"final_value": final}
        return (
            [{"kind": "linear", "begin": 0, "end": end, "start_value": start, "hold": False} | reaches | self._per]
            if end
            else []
        )
