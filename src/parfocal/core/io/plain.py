"""Results as JSON values."""

import dataclasses
import math
from pathlib import Path
from typing import Any


def plain(value: Any) -> Any:
    """A result as JSON values, without the arrays that its `repr` leaves out too."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if hasattr(value, "model_dump"):  # pydantic's
        return plain(value.model_dump())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
