"""What `parfocal doctor` tries of this task."""

from pathlib import Path
from typing import Any

from parfocal.config.sections.data import Synthetic
from parfocal.data.readers.synthetic import synthetic_dataset
from parfocal.tasks.common.small_networks import SMALL_RESNET


def trial(folder: Path) -> tuple[str, dict[str, Any]]:
    images, lines = synthetic_dataset(Synthetic(samples=48), (48, 48)), ["image,value"]
    for index in range(len(images)):
        images.open(index).save(folder / f"{index}.png")
        lines.append(f"{index}.png,{images.label(index) / 4}")
    (table := folder / "values.csv").write_text("\n".join(lines), encoding="utf-8")
    return str(table), SMALL_RESNET | {"data.val": 0}
