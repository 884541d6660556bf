"""What `model.name=auto` tried, and what it chose."""

from collections.abc import Sequence

from pydantic import BaseModel

from parfocal.core.metrics import Metric


class Tried(BaseModel):
    network: str
    size: tuple[int, int]
    score: float | None = None
    """Of a linear head on its frozen features, cross-validated."""
    images: int = 0
    remark: str = ""


class SearchRecord(BaseModel):
    metric: Metric
    tried: list[Tried]
    luck: float = 1.0
    """How many times more errors a choice makes on images that had no part in it."""

    def rows(self) -> Sequence[Sequence[str]]:
        """As a table with its heading."""
        return [("Network", "Size", "Images", self.metric.title, "")] + [
            (
                one.network,
                "×".join(map(str, one.size)),
                f"{one.images:,}" * bool(one.images),
                "" if one.score is None else self.metric.text(one.score),
                one.remark,
            )
            for one in self.tried
        ]
