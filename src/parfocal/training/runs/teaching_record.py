"""What came of `data.unlabelled`."""

from typing import Literal

from pydantic import BaseModel

from parfocal.core.metrics import Metric
from parfocal.training.estimate.measurement import Estimate

Role = Literal["teacher", "student", "student alone"]
ALONE = "untaught"
"""The name of the weights of the student alone, where they are the run's model."""


class Compared(BaseModel):
    role: Role
    network: str
    size: tuple[int, int]
    model: str
    """Its weights, from the run's folder. Empty if they were not kept."""
    estimate: Estimate | None
    test: float | None
    """The run's metric on the test split."""
    milliseconds: float | None
    """For one image in ONNX Runtime, on this machine's CPU. None if it cannot be exported."""
    megabytes: float | None


class TeachingRecord(BaseModel):
    metric: str
    models: list[Compared]
    taught: int
    """The unlabelled images that were trained on."""
    left_out: dict[str, int]
    """How many others there are, by the reason."""
    label_next: list[str]
    """The unlabelled images whose labels would help most, the best first."""
    unknown: list[str]
    """Some that are unlike all labelled images."""

    def with_student(self, student: Compared) -> "TeachingRecord":
        teacher, *others = (one for one in self.models if one.role != "student")
        return self.model_copy(update={"models": [teacher, student, *others]})

    def summary(self) -> str:
        left_out = "; ".join(f"{count:,} {reason}" for reason, count in self.left_out.items())
        return f"{self.taught:,} unlabelled images." + f" Left out: {left_out}." * bool(left_out)

    def rows(self, metric: Metric) -> list[tuple[str, ...]]:
        """As a table with its heading, less the columns that are empty."""
        rows = [("", "Network", "Size", f"{metric.title} to expect", "On the test split", "Latency", "File")]
        for one in self.models:
            own = one.estimate
            expected = own and "{} ({} to {})".format(*map(metric.text, (own.value, own.low, own.high)))
            test = "" if one.test is None else metric.text(one.test)
            costs = (f"{one.milliseconds:,.1f} ms", f"{one.megabytes:,.1f} MB") if one.milliseconds else ("", "")
            rows.append(
                (one.role.capitalize(), one.network, "×".join(map(str, one.size)), expected or "", test, *costs)
            )
        return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))
