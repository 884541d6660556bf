"""`pseudo_labels.npz`: what a teacher says of the unlabelled images. It is asked once, and a resume reads it here."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_versioned_json, replacing
from parfocal.data.audit.duplicates import Digests
from parfocal.data.dataset import Indices, Values
from parfocal.training.runs.teaching_record import TeachingRecord

PSEUDO_LABELS_VERSION = 1


class Labelling(BaseModel):
    """How they came about."""

    version: int = PSEUDO_LABELS_VERSION
    source: str
    """The fingerprint of the unlabelled images."""
    request: str
    """The settings that they were made from."""
    record: TeachingRecord
    """As yet without the student."""
    shown: list[int]
    """The indices of the record's `label_next`, and then of its `unknown`."""
    decided: dict[str, Any]
    """The section `unlabelled` that repeats this."""


@dataclass(frozen=True)
class PseudoLabels:
    about: Labelling
    indices: Indices
    """Among the unlabelled images."""
    targets: Values
    """For each of them the probability of each class, or each value."""
    held_out: int
    """So many of the first are not trained on, to show how closely the student follows its teacher."""
    features: Values
    """The embeddings of the first, if the student is the same frozen network as the teacher. Else empty."""
    digests: Digests
    """Of those that are trained on, which a later run from this one does not score."""

    def write(self, path: Path) -> None:
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **vars(self) | {"about": self.about.model_dump_json()})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                about = Labelling.model_validate(read_versioned_json(str(arrays["about"]), path, PSEUDO_LABELS_VERSION))
                return cls(
                    about,
                    arrays["indices"],
                    arrays["targets"],
                    int(arrays["held_out"]),
                    arrays["features"],
                    arrays["digests"],
                )
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise BadInputError(
                f"The run needs its teacher's labels, and cannot read {path}: {first_line(error)}. "
                "Put that file back, or start a new run with -o."
            ) from error
